// The side panel: the overview, search results, and the details of a box.

const ROWS_AT_FIRST = 8;
const MOST_ROWS = 100;

function row(text, note, click, status) {
  const label = html("span", status ? toned(status, "key") : {}, text);
  const attributes = { class: "row", click: click ?? null };
  return html(click ? "button" : "div", attributes, label, html("span", { class: "note" }, note));
}

// The first `most` items, and a button for more.
function rows(items, toRow, most = ROWS_AT_FIRST, start = 0) {
  const end = items.length - start > most + 1 ? start + most : items.length;
  const showMore = (event) => event.currentTarget.replaceWith(...rows(items, toRow, MOST_ROWS, end));
  const more = end < items.length ? [html("button", { class: "row note", click: showMore }, `and ${items.length - end} more`)] : [];
  return [...items.slice(start, end).map((item, i) => toRow(item, start + i)), ...more];
}

const section = (title, items, toRow) => items.length > 0 && html("section", {}, html("h3", {}, title), rows(items, toRow));

const entryStatus = ({ body, node }) => body.statusOf(node);

// Nodes whose name or op holds every word, with the exact matches first.
function search(view, query) {
  const whole = query.trim().toLowerCase();
  const words = whole.split(/\s+/).map((word) => parseTensor(word)[0]);
  const found = view.entries.filter(({ node }) => {
    const text = `${node.name} ${node.op}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const isExact = ({ node }) => [whole, words[0]].includes(node.name.toLowerCase());
  return [...found.filter(isExact), ...found.filter((entry) => !isExact(entry))];
}

function resultRows(entries, current, go) {
  const start = Math.max(current - (current % MOST_ROWS), 0);
  const resultRow = (entry, at) => {
    const element = row(entry.node.name, opText(entry.node), () => go(at), entryStatus(entry));
    element.classList.toggle("current", at === current);
    return element;
  };
  return html("div", {}, html("p", { class: "note" }, counted(entries.length, "node")), rows(entries, resultRow, MOST_ROWS, start));
}

function interfaceOf({ signature }) {
  const { inputs, outputs } = signature === null ? {} : mapOf(model.signatures).get(signature);
  const named = (tensors, guesses) => (tensors ? Object.entries(tensors) : guesses.map((x) => [x.tensor, x]));
  return [named(inputs, model.likely_inputs), named(outputs, model.likely_outputs)];
}

// `actions.list` shows entries as results, and `actions.visit` goes to a node of the box's graph or function.
function overview(view, actions) {
  const [inputs, outputs] = view.request ? interfaceOf(view.request) : [[], []];
  const tensorRow = ([key, x]) => row(key, specText(x), () => actions.visit(view.root, parseTensor(x.tensor)[0]));
  const grouped = (state, keyOf) => {
    const entries = view.entries.filter((entry) => (state ? entryStatus(entry).state === state : !isArgument(entry.node)));
    return [...Map.groupBy(entries, keyOf)];
  };
  const listRow = (isToned) => ([text, entries]) =>
    row(text, counted(entries.length, "node"), () => actions.list(entries), isToned && entryStatus(entries[0]));
  const clusterName = (entry) => `cluster ${entryStatus(entry).cluster} on ${entryStatus(entry).device}`;
  const byName = ([a], [b]) => a.localeCompare(b, "en", { numeric: true });
  const byCount = ([, a], [, b]) => b.length - a.length;
  return [
    html("p", { class: "note" }, "Click a box to unfold it or to see its details. Drag or scroll to move; Ctrl and scroll to zoom."),
    section("Cannot run", Object.entries(model.faults), ([what, why]) => row(what, why)),
    section("Unsupported", grouped("unsupported", ({ node }) => node.op), listRow(true)),
    section("Inputs", inputs, tensorRow),
    section("Outputs", outputs, tensorRow),
    section("Clusters", grouped("compiled", clusterName).sort(byName), listRow(true)),
    section("Not compiled", grouped("uncompiled", ({ node }) => node.op).sort(byCount), listRow(true)),
    section("Ops", grouped(null, ({ node }) => node.op).sort(byCount), listRow(false)),
    section("Variables", Object.entries(model.variables), ([name, spec]) => row(name, specText(spec))),
  ];
}

function fateText({ state, cluster, device, reason }) {
  if (state === "compiled") return `Compiled in cluster ${cluster}, on ${device}.`;
  return state === "uncompiled" ? `Not compiled, on ${device}: ${reason}.` : "This op is not supported.";
}

function nodeDetails(box, node, actions) {
  const { body } = box;
  const status = body.statusOf(node);
  const link = (name, text, note) => row(text, note, body.nodes.has(name) ? () => actions.visit(box.home, name) : null);
  const inputRow = (tensor) => link(parseTensor(tensor)[0], tensor, specText(body.specOf(...parseTensor(tensor))));
  const nodeRow = (name) => link(name, name, body.nodes.get(name)?.op);
  return [
    html("h2", {}, opText(node)),
    html("p", {}, node.name),
    body.name !== null && html("p", { class: "note" }, `in the function ${body.name}`),
    status.state !== "plain" && html("p", toned(status, "key"), fateText(status)),
    status.isUnused && html("p", { class: "note" }, "No output needs this node, so it never runs."),
    section("Inputs", node.inputs, inputRow),
    section("Waits for", node.controls, nodeRow),
    section("Outputs", status.outputs ?? [], (spec, port) => row(String(port), specText(spec))),
    section("Used by", body.users.get(node.name) ?? [], nodeRow),
    section("Attributes", Object.entries(node.attributes), ([name, value]) => row(name, value)),
  ];
}

function groupDetails(box) {
  const names = { plain: "other", uncompiled: "not compiled", unsupported: "unsupported" };
  const shareRow = ([key, count]) => row(names[key] ?? `cluster ${key}`, counted(count, "node"), null, statusFor(key));
  const [title, note] = captions(box);
  return [html("h2", {}, title), html("p", { class: "note" }, note), section("Holds", [...box.tally], shareRow)];
}
