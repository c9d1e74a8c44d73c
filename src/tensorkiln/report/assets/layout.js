// Turns a group's rows and lanes, which were laid out for folded boxes, into coordinates for those that are open now.

const BOX = { width: 184, height: 40 }; // the width is also in layout.py
const GAP = { x: 20, y: 30 };
const HEADER = 38;
const PADDING = 16;
const LANE = 2;

// Sets the size of `box`, and the coordinates within it of all that it shows.
function measure(box) {
  if (!box.isOpen) return Object.assign(box, box.item.kind === "point" ? { width: LANE, height: 0 } : BOX);
  const slots = box.children.map((child) => ({ ...measure(child), row: child.item.row, foldedX: child.item.x }));
  box.routes = box.group.edges.map((edge) => {
    const top = Math.min(slots[edge.from].row, slots[edge.to].row);
    return { edge, lanes: edge.lanes?.map((foldedX, i) => ({ row: top + 1 + i, foldedX, width: LANE, height: 0 })) };
  });
  const everything = [...slots, ...box.routes.flatMap((route) => route.lanes ?? [])];
  const width = spread(everything);
  box.rows = stack(everything);
  box.width = Math.max(width, BOX.width) + 2 * PADDING;
  box.height = (box.rows.at(-1)?.bottom ?? HEADER) + PADDING;
  for (const slot of everything) slot.x += (box.width - width) / 2;
  box.children.forEach((child, i) => {
    child.x = slots[i].x - child.width / 2;
    child.y = box.rows[child.item.row].top;
  });
  return box;
}

// Sets the x of each slot's middle, and returns the width of all. Room for a grown box is made in every row alike,
// so that what was in line stays in line.
function spread(slots) {
  const rightEnds = [];
  let shift = 0;
  const columns = Map.groupBy(slots.toSorted((a, b) => a.foldedX - b.foldedX), (slot) => slot.foldedX);
  for (const [foldedX, column] of columns) {
    for (const { row, width } of column) shift = Math.max(shift, (rightEnds[row] ?? -Infinity) + GAP.x + width / 2 - foldedX);
    for (const slot of column) {
      slot.x = foldedX + shift;
      rightEnds[slot.row] = slot.x + slot.width / 2;
    }
  }
  const left = Math.min(...slots.map((slot) => slot.x - slot.width / 2));
  for (const slot of slots) slot.x -= left;
  return Math.max(0, ...slots.map((slot) => slot.x + slot.width / 2));
}

// The top and the bottom of each row.
function stack(slots) {
  const heights = [];
  for (const { row, height } of slots) heights[row] = Math.max(heights[row] ?? 0, height);
  let top = HEADER;
  return Array.from(heights, (height = 0) => {
    const row = { top, bottom: top + height };
    top = row.bottom + (height ? GAP.y : GAP.y * 0.8);
    return row;
  });
}

// Where `box` lies in the whole picture.
function positionOf(box) {
  let [x, y] = [0, 0];
  for (let inner = box; inner.parent; inner = inner.parent) [x, y] = [x + inner.x, y + inner.y];
  return { x, y };
}
