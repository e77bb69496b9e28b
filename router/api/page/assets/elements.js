// Building blocks. Whatever comes from the cluster enters the page as a text node, and is never parsed as HTML.

const COLORS = ["blue", "orange", "teal", "purple", "pink", "olive", "brown", "grey"];
const STATE_COLORS = new Map([
  ["ready", "good"], ["serving", "good"], ["done", "good"], ["starting", "blue"], ["running", "blue"],
  ["draining", "warn"], ["standby", "faint"], ["removed", "faint"],
]);
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children); // a string or a number becomes a text node
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const colored = (color, ...children) => element("span", color, ...children);
const dot = (color) => element("span", `dot ${color}`);
const badge = (state) => element("span", `badge ${STATE_COLORS.get(state) ?? "bad"}`, state);

function meter(fraction, color = fraction > 0.9 ? "warn" : "blue") {
  const bar = element("span", color);
  bar.style.width = `${Math.round(100 * Math.min(fraction, 1))}%`;
  return [element("span", "meter", bar), element("span", "", percent(Math.round(100 * fraction) / 100))];
}

// Replaces only what has changed, so that text which someone has selected stays selected.
function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (child.tagName === "TR" && old.tagName === "TR") update(old, [...child.childNodes]);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const setText = (id, text) => update(byId(id), [document.createTextNode(text)]);

// A column is [heading, cell(row), class]. One whose cells are all null is left out.
// A table without rows shows `ifEmpty`, or else hides its section.
function fill(id, rows, columns, ifEmpty) {
  const table = byId(id);
  table.closest("section").hidden = !rows.length && !ifEmpty;
  if (!rows.length) return update(table, [element("tr", "", element("td", "faint", ifEmpty ?? ""))]);
  const shown = columns.map(([heading, cell, kind]) => ({ heading, kind, cells: rows.map(cell) }))
    .filter(({ cells }) => cells.some((cell) => cell != null));
  const line = (index) => shown.map(({ kind, cells }) => element("td", kind, ...[cells[index] ?? ""].flat()));
  update(table, [
    element("tr", "", ...shown.map(({ heading, kind }) => element("th", kind, heading))),
    ...rows.map((_, index) => element("tr", "", ...line(index))),
  ]);
}
