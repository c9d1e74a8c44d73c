// The model as a tree of boxes that fold. A function has a branch for each call, which grows when it is opened.

const { model, pictures, groups } = JSON.parse(byId("data").textContent);
const mapOf = (object) => new Map(Object.entries(object));
const LOOP_OPS = new Set(["While", "StatelessWhile", "XlaWhile", "For"]);
const isArgument = (node) => node.op === "_Arg";
const opText = (node) => (isArgument(node) ? "argument" : node.op);

function parseTensor(tensor) {
  const [, name, port] = tensor.match(/^(.*?)(?::(\d+))?$/s);
  return [name, Number(port ?? 0)];
}

// The model's graph or one of its functions, with what one request does with its nodes.
class Body {
  constructor(name, nodes, picture, plans) {
    this.name = name;
    this.group = picture.group;
    this.shownBy = mapOf(picture.shownBy);
    this.plans = plans && mapOf(plans);
    // The group and the position of the box for each drawn node, and for each inner group.
    this.addresses = new Map();
    const pending = [this.group];
    for (const group of pending) {
      groups[group].boxes.forEach((box, position) => {
        if (box.kind !== "point") this.addresses.set(box.node ?? box.group, [group, position]);
        if ("group" in box) pending.push(box.group);
      });
    }
    const pictured = nodes.filter(({ name }) => this.addresses.has(name) || this.shownBy.has(name));
    this.nodes = new Map(pictured.map((node) => [node.name, node]));
    this.users = new Map();
    for (const node of pictured) {
      for (const source of new Set([...node.inputs.map((x) => parseTensor(x)[0]), ...node.controls])) {
        if (!this.users.has(source)) this.users.set(source, []);
        this.users.get(source).push(node.name);
      }
    }
  }

  // The positions of the boxes that lead to a node.
  pathTo(name) {
    const path = [];
    for (let key = this.shownBy.get(name) ?? name; key !== this.group; key = this.addresses.get(key)[0]) {
      path.unshift(this.addresses.get(key)[1]);
    }
    return path;
  }

  statusOf(node) {
    const plan = this.plans?.get(node.name);
    // A node that is fed or not needed never runs, so its op need not be supported.
    const isIdle = this.plans && !plan?.cluster && !plan?.reason;
    if (isArgument(node) || isIdle) return { state: "plain", outputs: plan?.outputs, isUnused: isIdle && !plan };
    const state = !node.supported ? "unsupported" : plan?.cluster ? "compiled" : plan ? "uncompiled" : "plain";
    return { ...plan, state };
  }

  specOf(name, port) {
    return this.plans?.get(name)?.outputs[port];
  }
}

// What the picture shows: one request, or the whole graph.
class View {
  constructor(index) {
    const request = model.requests[index];
    const functions = mapOf(model.functions);
    const functionPictures = mapOf(pictures.functions);
    const functionPlans = mapOf(request?.functions ?? {});
    this.request = request;
    this.graph = new Body(null, model.nodes, request ? pictures.requests[index] : pictures.graph, request?.nodes);
    this.functions = new Map();
    // Every node of the view, once. `caller` is the entry of the first node that calls its function.
    this.entries = [...this.graph.nodes.values()].map((node) => ({ body: this.graph, node }));
    for (const caller of this.entries) {
      Object.values(caller.node.calls).forEach((name, role) => {
        if (this.functions.has(name)) return;
        const plans = request && (functionPlans.get(name) ?? {});
        const body = new Body(name, functions.get(name).nodes, functionPictures.get(name), plans);
        this.functions.set(name, body);
        for (const node of body.nodes.values()) this.entries.push({ body, node, caller, role });
      });
    }
    this.tallies = this.tally();
    this.root = new Box(this, null, this.graph, { kind: "graph", group: this.graph.group });
    this.root.isOpen = true;
  }

  // For each group, how many nodes inside it have each colour. Callees come after their first callers.
  tally() {
    const tallies = new Map();
    const add = (group, counts) => {
      if (!tallies.has(group)) tallies.set(group, new Map());
      addCounts(tallies.get(group), counts);
    };
    for (const { body, node } of this.entries.toReversed()) {
      const { state, cluster } = body.statusOf(node);
      const called = Object.values(node.calls).map((name) => tallies.get(this.functions.get(name).group) ?? []);
      const counts = called.reduce(addCounts, new Map(isArgument(node) ? [] : [[cluster ?? state, 1]]));
      for (let key = body.shownBy.get(node.name) ?? node.name; key !== body.group; ) {
        key = body.addresses.get(key)[0];
        add(key, counts);
      }
    }
    return tallies;
  }

  // Opens what hides an entry's node, and returns its box.
  reveal(entry) {
    const calls = [];
    for (let step = entry; step; step = step.caller) calls.unshift(step);
    return calls.reduce((box, step) => (step.caller ? box.callee(step.role) : box).reveal(step.node.name), this.root);
  }
}

function addCounts(total, counts) {
  for (const [key, count] of counts) total.set(key, (total.get(key) ?? 0) + count);
  return total;
}

class Box {
  constructor(view, parent, body, item) {
    Object.assign(this, { view, parent, body, item, isOpen: false });
    this.node = body.nodes.get(item.node);
    this.calls = Object.entries(this.node?.calls ?? {});
    this.canOpen = "group" in item || this.calls.length > 0;
  }

  get children() {
    this.grown ??= this.group.boxes.map((item) => new Box(this.view, this, item.body ?? this.innerBody, item));
    return this.grown;
  }

  // A node with one function holds that function's boxes. One with several holds a box for each.
  get innerBody() {
    return this.calls.length === 1 ? this.view.functions.get(this.calls[0][1]) : this.body;
  }

  get group() {
    if (this.calls.length < 2) return groups[this.item.group ?? this.innerBody.group];
    const boxes = this.calls.map(([label, name], x) => {
      const body = this.view.functions.get(name);
      return { kind: "function", label, body, group: body.group, row: 0, x };
    });
    return { boxes, edges: [] };
  }

  get isLoop() {
    if (this.node) return LOOP_OPS.has(this.node.op);
    return this.item.kind === "scope" && this.group.boxes.some((x) => this.body.nodes.get(x.node)?.op === "LoopCond");
  }

  // How many nodes inside have each cluster or other state.
  get tally() {
    const inner = this.node ? this.calls.map(([, name]) => this.view.functions.get(name).group) : [this.item.group];
    return inner.map((group) => this.view.tallies.get(group) ?? []).reduce(addCounts, new Map());
  }

  callee(role) {
    this.isOpen = true;
    return this.calls.length === 1 ? this : this.children[role];
  }

  // Opens the way to a node of the graph or function that this box holds.
  reveal(name) {
    return this.innerBody.pathTo(name).reduce((box, position) => {
      box.isOpen = true;
      return box.children[position];
    }, this);
  }

  // The box that holds all of this box's graph or function.
  get home() {
    let box = this.parent;
    while (["scope", "part"].includes(box.item.kind)) box = box.parent;
    return box;
  }

  shown() {
    const boxes = [this];
    for (const box of boxes) if (box.isOpen) for (const child of box.children) boxes.push(child);
    return boxes;
  }
}

const sum = (numbers) => [...numbers].reduce((a, b) => a + b, 0);
