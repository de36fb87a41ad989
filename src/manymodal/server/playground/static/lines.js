// For the tasks that take one text on each line of the box.

/** The lines that are not blank, each with the name that a message would give it. */
export function linesOf(text) {
  return text.split("\n").flatMap((line, index) => (line.trim() ? [{ line, name: `line ${index + 1}` }] : []));
}

/** The request's `places`, where these lines are the list in `field`. */
export const placesOf = (lines, field) => Object.fromEntries(lines.map(({ name }, at) => [`${field}[${at}]`, name]));
