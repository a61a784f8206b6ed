// Changing the page in place, so that scrolling, clicks and selections outlast a refresh.
// Names come from files and from trainers, so they only ever become text nodes.

export const byId = (id) => document.getElementById(id);
export const count = (value) => Math.round(value).toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? units.at(-1);
  return `${(seconds / size).toFixed(seconds < 10 * size ? 1 : 0)} ${unit}`;
}

// Text that is selected stays as it is, unless it is `urgent`.
export function setText(element, text, urgent = false) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(element, true);
  if (element.textContent !== text && (urgent || !isSelected)) element.textContent = text;
}

// One child for each item, kept for as long as its key is there. New ones go at the end.
export function keepChildren(parent, items, keyOf, make, update) {
  const children = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  for (const item of items) {
    const key = String(keyOf(item));
    const child = children.get(key) ?? parent.appendChild(make());
    child.dataset.key = key;
    children.delete(key);
    update(child, item);
  }
  for (const child of children.values()) child.remove();
}

// A row is a key, and then for each cell its text or [text, class, columns].
export function fillTable(table, rows, whenEmpty) {
  const shown = rows.length ? rows : [["", [whenEmpty, "faint", 9]]];
  keepChildren(table.tBodies[0], shown, ([key]) => key, () => document.createElement("tr"), (row, [, ...cells]) => {
    cells.forEach((content, number) => {
      const [text, className = "", colSpan = 1] = Array.isArray(content) ? content : [content];
      setText(Object.assign(row.cells[number] ?? row.insertCell(), { className, colSpan }), text);
    });
  });
}
