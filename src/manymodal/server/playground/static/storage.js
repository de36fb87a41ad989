// What outlives a reload, until the tab closes. A browser may forbid storage, and then nothing does.

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`manymodal.${name}`));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(`manymodal.${name}`, JSON.stringify(value));
  } catch {
    // The page works as well without.
  }
}

export function keepAcrossReloads(field, name = field.id) {
  const property = field.type === "checkbox" ? "checked" : "value";
  field[property] = recall(name) ?? field[property];
  field.addEventListener("input", () => remember(name, field[property]));
}
