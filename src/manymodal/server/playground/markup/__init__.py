"""From a reply's Markdown to a tree of elements. It runs in a process of its own, so it imports little."""
