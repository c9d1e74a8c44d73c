// The state of the page, and what changes it.

const FEWEST_BOXES = 5;
const BOXES_AT_FIRST = 40;
const MOST_BOXES_TO_UNFOLD = 1500;
const LEAST_READABLE_SCALE = 0.75;

class Page {
  camera = new Camera(byId("canvas"), byId("scene"));
  views = new Map();

  show(index) {
    if (!this.views.has(index)) this.views.set(index, unfoldedAtFirst(new View(index), this.camera.size.width));
    this.view = this.views.get(index);
    this.select(null);
    this.find();
    this.camera.fit(this.view.root, LEAST_READABLE_SCALE);
  }

  redraw() {
    byId("scene").replaceChildren(svg("g", {}, contents(measure(this.view.root), this)));
  }

  // A constant or a variable has no box of its own, so `node` need not be the box's.
  select(box, node = box?.node) {
    this.selected = box;
    const back = box && row("← Overview", "", () => this.select(null));
    const details = !box ? overview(this.view, this) : node ? nodeDetails(box, node, this) : groupDetails(box);
    byId("details").replaceChildren(html("div", {}, back, details));
    byId("details").scrollTop = 0;
    this.redraw();
  }

  // The middle of the box's top stays where it was.
  press(box) {
    const top = () => ({ x: positionOf(box).x + box.width / 2, y: positionOf(box).y });
    const before = top();
    box.isOpen = box.canOpen && !box.isOpen;
    this.select(box);
    this.camera.moveBy((before.x - top().x) * this.camera.scale, (before.y - top().y) * this.camera.scale);
    box.element.firstChild.focus({ preventScroll: true });
  }

  goTo(box, node) {
    this.select(box, node);
    const { x, y } = positionOf(box);
    this.camera.centre(x + box.width / 2, y + BOX.height / 2, Math.max(this.camera.scale, LEAST_READABLE_SCALE));
  }

  visit(home, name) {
    this.goTo(home.reveal(name), home.innerBody.nodes.get(name));
  }

  find() {
    const query = byId("search").value;
    this.setResults(query.trim() ? search(this.view, query) : null, -1);
  }

  list(entries) {
    this.setResults(entries, 0);
  }

  setResults(entries, current) {
    this.results = { entries, current };
    byId("results").replaceChildren(entries ? resultRows(entries, current, (at) => this.setResults(entries, at)) : "");
    byId("results").querySelector(".current")?.scrollIntoView({ block: "nearest" });
    if (entries?.[current]) this.goTo(this.view.reveal(entries[current]), entries[current].node);
  }

  step(by) {
    const { entries, current } = this.results;
    if (entries?.length) this.setResults(entries, (current + by + 2 * entries.length) % entries.length);
  }

  // Opens each folded box in view, as far as the picture stays quick.
  unfold() {
    const shown = this.view.root.shown();
    let count = shown.length;
    for (const box of shown.filter((box) => box.canOpen && !box.isOpen)) {
      count += box.children.length;
      box.isOpen = count <= MOST_BOXES_TO_UNFOLD;
    }
    this.redraw();
    this.camera.fit(this.view.root, LEAST_READABLE_SCALE / 2);
  }

  fold() {
    for (const box of this.view.root.shown().slice(1)) box.isOpen = false;
    this.select(null);
    this.camera.fit(this.view.root, LEAST_READABLE_SCALE);
  }
}

// Opens the boxes that hold the most for as long as few are shown, and any that holds nearly everything. It stops where
// the picture would get too wide to read.
function unfoldedAtFirst(view, width) {
  const sizeOf = (box) => sum(box.tally.values());
  for (let opened = 0; opened < BOXES_AT_FIRST; opened++) {
    const shown = view.root.shown();
    const [largest] = shown.filter((box) => box.canOpen && !box.isOpen).sort((a, b) => sizeOf(b) - sizeOf(a));
    const drawn = shown.filter((box) => box.item.kind !== "point" && !box.isOpen).length;
    const isNearlyAll = largest && sizeOf(largest) > sizeOf(view.root) / 2;
    if (!largest || (drawn + largest.children.length > BOXES_AT_FIRST && !isNearlyAll)) break;
    largest.isOpen = true;
    if (drawn >= FEWEST_BOXES && measure(view.root).width * LEAST_READABLE_SCALE > width) {
      largest.isOpen = false;
      break;
    }
  }
  return view;
}

function introduce() {
  const parts = model.path.split("/");
  const name = (model.format === "SavedModel" ? parts.slice(0, -1) : parts).slice(-2).join("/") || model.path;
  document.title = `${name} · tensorkiln`;
  byId("model-name").textContent = name;
  byId("model-format").textContent = [model.format, ...model.tags].join(" · ");
  const titles = model.requests.map(({ signature }) => (signature === null ? "Likely outputs" : `Signature ${signature}`));
  filled(byId("view"), {}, [...titles, "Whole graph"].map((title) => html("option", {}, title)));
  byId("view").selectedIndex = Math.max(titles.indexOf("Signature serving_default"), 0);
}

const page = new Page();
introduce();
page.show(byId("view").selectedIndex);

byId("view").onchange = (event) => page.show(event.target.selectedIndex);
byId("search").oninput = () => page.find();
byId("search").addEventListener("keydown", (event) => event.key === "Enter" && page.step(event.shiftKey ? -1 : 1));
byId("unfold").onclick = () => page.unfold();
byId("fold").onclick = () => page.fold();
byId("fit").onclick = () => page.camera.fit(page.view.root, 0);
byId("zoom-in").onclick = () => page.camera.zoom(1.4);
byId("zoom-out").onclick = () => page.camera.zoom(1 / 1.4);
document.onkeydown = (event) => {
  if (event.key === "Escape") page.select(null);
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").select();
  }
};
