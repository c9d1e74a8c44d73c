// Pans and zooms the picture.

const MARGIN = 24;
const DRAG_THRESHOLD = 4;

class Camera {
  constructor(canvas, scene) {
    Object.assign(this, { canvas, scene, x: 0, y: 0, scale: 1 });
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => (this.grip = { x: event.clientX, y: event.clientY }));
    canvas.addEventListener("pointermove", (event) => this.onMove(event));
    addEventListener("pointerup", () => (this.grip = null));
  }

  onWheel(event) {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return this.moveBy(-event.deltaX, -event.deltaY);
    const { left, top } = this.canvas.getBoundingClientRect();
    this.zoom(Math.exp(-Math.max(Math.min(event.deltaY, 30), -30) / 100), event.clientX - left, event.clientY - top);
  }

  // Capturing the pointer keeps the end of a drag from being a click on a box.
  onMove({ buttons, clientX: x, clientY: y, pointerId }) {
    if (!buttons || !this.grip) return;
    if (!this.canvas.hasPointerCapture(pointerId) && Math.hypot(x - this.grip.x, y - this.grip.y) < DRAG_THRESHOLD) return;
    this.canvas.setPointerCapture(pointerId);
    this.moveBy(x - this.grip.x, y - this.grip.y);
    this.grip = { x, y };
  }

  get size() {
    return this.canvas.getBoundingClientRect();
  }

  moveBy(x, y) {
    this.x += x;
    this.y += y;
    this.scene.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  // Keeps what is at (x, y) on the canvas in its place.
  zoom(factor, x = this.size.width / 2, y = this.size.height / 2) {
    const change = Math.max(Math.min(this.scale * factor, 3), 0.005) / this.scale;
    this.scale *= change;
    this.moveBy((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  // Puts a point of the picture in the middle of the canvas.
  centre(x, y, scale) {
    Object.assign(this, { scale, x: 0, y: 0 });
    this.moveBy(this.size.width / 2 - x * scale, this.size.height / 2 - y * scale);
  }

  // Shows all of `root`. If that takes a scale below `least`, it shows the top.
  fit({ width, height }, least) {
    const room = { width: this.size.width - 2 * MARGIN, height: this.size.height - 2 * MARGIN };
    const scale = Math.max(Math.min(room.width / width, room.height / height, 1), least);
    this.centre(width / 2, Math.min(height, room.height / scale) / 2, scale);
  }
}
