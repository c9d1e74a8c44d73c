// Draws measured boxes and the edges between them as SVG.

const TEXT_INSET = 10;
const STUB = 14;
const ruler = document.createElement("canvas").getContext("2d");

// Names differ most at their ends, so a long one loses its middle.
function fitted(text, width, font) {
  ruler.font = `${font} system-ui, sans-serif`;
  const measured = ruler.measureText(text).width;
  if (measured <= width) return text;
  const kept = Math.max(Math.floor((text.length * width) / measured) - 3, 2);
  return `${text.slice(0, Math.floor(kept / 2))}…${text.slice(-Math.ceil(kept / 2))}`;
}

const statusFor = (key) => (typeof key === "number" ? { state: "compiled", cluster: key } : { state: key });

// A box with others inside has a colour only if they agree, or if any is unsupported.
function statusOf(box) {
  const own = box.node ? box.body.statusOf(box.node) : { state: "plain" };
  if (!box.canOpen || ["compiled", "unsupported"].includes(own.state)) return own;
  const keys = [...box.tally.keys()].filter((key) => key !== "plain");
  return statusFor(keys.includes("unsupported") && !box.isOpen ? "unsupported" : keys.length === 1 ? keys[0] : "plain");
}

function captions(box) {
  const { node, item } = box;
  if (!box.canOpen) return [opText(node), item.label];
  const size = counted(sum(box.tally.values()), "node");
  const isCall = node?.op.endsWith("PartitionedCall");
  const title = isCall ? box.calls[0][1].replace(/^__inference_/, "") : item.label;
  const kind = box.isLoop ? "loop" : isCall ? "function" : (node?.op ?? item.kind);
  return [box.isLoop ? `↻ ${title}` : title, `${kind}, ${size}`];
}

// A bar along the foot of a folded box, which shows what it holds.
function shares(box) {
  const parts = [...box.tally].filter(([key]) => key !== "plain");
  if (parts.length < 2) return [];
  const [width, total] = [box.width - 2 * TEXT_INSET, sum(parts.map(([, count]) => Math.sqrt(count)))];
  let x = TEXT_INSET;
  return parts.map(([key, count]) => {
    const part = { x, y: box.height - 5, width: (width * Math.sqrt(count)) / total, height: 3 };
    x += part.width;
    return svg("rect", { ...toned(statusFor(key), "share"), ...part });
  });
}

function face(box, status, actions) {
  const { width, height } = box;
  const [title, note] = captions(box);
  const isFolded = box.canOpen && !box.isOpen;
  const device = model.device !== "cpu" && !box.canOpen && status.state !== "plain" && status.device;
  const room = width - 2 * TEXT_INSET - (box.canOpen ? 14 : device ? 34 : 0);
  const attributes = {
    class: "face",
    role: "button",
    tabindex: 0,
    "aria-expanded": box.canOpen ? box.isOpen : null,
    click: () => actions.press(box),
    keydown: (event) => event.key === "Enter" && actions.press(box),
  };
  return svg(
    "g",
    attributes,
    svg("title", {}, box.node?.name ?? box.item.label),
    isFolded && svg("rect", { class: "stack", x: 3, y: 3, width, height, rx: 6 }),
    svg("rect", { class: "frame", width, height, rx: 6 }),
    svg("text", { class: "title", x: TEXT_INSET, y: 17 }, fitted(title, room, "600 12px")),
    svg("text", { x: TEXT_INSET, y: 31 }, fitted(note, room, "11px")),
    box.canOpen && svg("text", { class: "sign", x: width - 13, y: 18 }, box.isOpen ? "−" : "+"),
    device && svg("text", { class: "device", x: width - 7, y: 15 }, device),
    isFolded && shares(box),
  );
}

function shapeLabel(box) {
  const shape = box.item.output && box.body.specOf(...box.item.output)?.shape;
  const text = shape?.map((size) => size ?? "?").join("×");
  return text && svg("text", { class: "shape", x: anchor(box, -1) - box.x + 7, y: box.height + 15 }, text);
}

// The x at which edges meet a box. On an open one that is in line with its first or last point, if it has that.
function anchor(box, end) {
  const point = box.isOpen && box.children.at(end);
  return box.x + (point?.item?.kind === "point" ? point.x + LANE / 2 : box.width / 2);
}

// Straight through each row, and curved between the rows.
function edgePath(parent, { edge, lanes = [] }) {
  const [upper, lower] = [edge.from, edge.to].sort((a, b) => a - b).map((at) => parent.children[at]);
  const isBackward = edge.from > edge.to;
  const aside = isBackward ? 24 : 0;
  const stretches = [
    [anchor(upper, -1) + aside, upper.y + upper.height, parent.rows[upper.item.row].bottom],
    ...lanes.map(({ x, row }) => [x, parent.rows[row].top, parent.rows[row].bottom]),
    [anchor(lower, 0) + aside, lower.y, lower.y],
  ];
  const steps = isBackward ? stretches.toReversed().map(([x, top, bottom]) => [x, bottom, top]) : stretches;
  return steps
    .map(([x, start, end], i) => {
      const [lastX, , lastY] = steps[i - 1] ?? [];
      const middle = (lastY + start) / 2;
      return (i ? `C${lastX} ${middle} ${x} ${middle} ${x} ${start}` : `M${x} ${start}`) + (end === start ? "" : `V${end}`);
    })
    .join("");
}

// An edge with no lanes is drawn only while one of its ends is selected. A stub at each end tells of it.
function stubs(parent) {
  const hidden = parent.routes.filter((route) => !route.lanes).map((route) => route.edge);
  const ends = (side) => [...new Set(hidden.map((edge) => parent.children[edge[side]]))].filter((box) => box.height);
  return [
    ...ends("from").map((box) => `M${box.x + 20} ${box.y + box.height}v${STUB}`),
    ...ends("to").map((box) => `M${box.x + 20} ${box.y - STUB}v${STUB}`),
  ].map((d) => svg("path", { class: "edge", d }));
}

function edges(parent, selected) {
  const drawn = parent.routes.flatMap((route) => {
    const { from, to, isControl } = route.edge;
    const [source, user] = [parent.children[from], parent.children[to]];
    const near = source === selected || user === selected;
    const traits = { near, control: isControl, backward: from > to && parent.isLoop, outward: user.item.kind === "point" };
    const classes = ["edge", ...Object.keys(traits).filter((name) => traits[name])].join(" ");
    return route.lanes || near ? [svg("path", { class: classes, d: edgePath(parent, route) })] : [];
  });
  return [...stubs(parent), ...drawn];
}

const contents = (box, actions) => [...edges(box, actions.selected), ...box.children.map((x) => draw(x, actions))];

// `actions` has the `selected` box, and `press`, which is called with a box that is clicked.
function draw(box, actions) {
  if (box.item.kind === "point") return svg("circle", { class: "point", cx: box.x + LANE / 2, cy: box.y, r: 2.5 });
  const status = statusOf(box);
  const form = !box.canOpen ? "leaf" : box.isOpen ? "open" : "folded";
  box.element = svg(
    "g",
    {
      ...toned(status, "box", form, box.isLoop && "loop", box === actions.selected && "selected"),
      transform: `translate(${box.x} ${box.y})`,
    },
    face(box, status, actions),
    box.isOpen && contents(box, actions),
    svg("g", {}, shapeLabel(box)),
  );
  return box.element;
}
