// Builds elements. Strings become text nodes, so a name from the model is never read as markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("canvas").namespaceURI, tag), attributes, children);

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const shapeText = (shape) => (shape ? `[${shape.map((size) => size ?? "?").join(", ")}]` : "[...]");

const specText = (spec) => (spec ? `${spec.dtype ?? "?"} ${shapeText(spec.shape)}` : "");

// Blues, greens and violets, which keep clear of the colours for trouble.
const HUES = [215, 160, 255, 190, 110, 310, 235, 135];

// The attributes that give an element the colour of a node's state.
const toned = ({ state, cluster }, ...classes) => ({
  class: [state, ...classes].filter(Boolean).join(" "),
  style: cluster ? `--hue: ${HUES[(cluster - 1) % HUES.length]}` : null,
});
