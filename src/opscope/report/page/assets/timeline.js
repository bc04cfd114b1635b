// A timeline on a canvas, since plotly is slow with a hundred thousand bars.

const AXIS_HEIGHT = 22;

function unpacked(text, ArrayType) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new ArrayType(bytes.buffer);
}

// With as many digits as it takes to tell instants a step apart.
function durationText(ns, stepNs = ns / 100) {
  const [scale, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => ns >= size) ?? [1, "ns"];
  const digits = ns ? Math.max(0, Math.ceil(Math.log10(scale / stepNs) - 1e-9)) : 0;
  return `${Number((ns / scale).toFixed(Math.min(digits, 9)))} ${unit}`;
}

function made(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

class Timeline {
  constructor(element, card) {
    this.element = element;
    this.card = card;
    this.start = unpacked(card.start, Float64Array);
    this.duration = unpacked(card.duration, Float32Array);
    this.lane = unpacked(card.lane, Uint16Array);
    this.kind = unpacked(card.kind, Uint16Array);
    this.label = unpacked(card.label, Uint32Array);
    this.extent = this.start.reduce((most, at, index) => Math.max(most, at + this.duration[index]), 1);
    this.laneHeight = Math.max(8, Math.min(34, Math.floor(560 / card.lanes.length)));
    this.canvas = made("canvas", { tabIndex: 0, ariaLabel: "Timeline: the arrows move it, and + and - zoom" });
    this.tip = made("div", { className: "tip", hidden: true });
    this.swatches = card.kinds.map(() => made("i"));
    element.append(this.legend(), this.canvas, this.tip);
    this.listen();
    this.show(...(card.window ?? [0, this.extent]));
    new ResizeObserver(() => this.paint()).observe(element);
    follow(() => this.paint());
    painters.push(() => this.paint());
  }

  legend() {
    const button = (text, onclick) => made("button", { onclick }, text);
    const controls = made(
      "span",
      { className: "controls" },
      "Drag to move, Ctrl + wheel to zoom",
      button("+", () => this.zoom(0.5)),
      button("−", () => this.zoom(2)),
      button("All", () => this.show(0, this.extent)),
    );
    const kinds = this.card.kinds.map(([text], index) => made("span", {}, this.swatches[index], text));
    return made("div", { className: "legend" }, ...kinds, controls);
  }

  listen() {
    const { canvas } = this;
    let drag = null;
    canvas.onpointerdown = (event) => {
      drag = { x: event.clientX, from: this.from, to: this.to, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      this.describe(drag ? -1 : this.spanAt(event), event);
      if (!drag) return;
      drag.hasMoved ||= Math.abs(event.clientX - drag.x) > 3;
      const shift = (drag.x - event.clientX) / this.pixelsPerNs;
      if (drag.hasMoved) this.show(drag.from + shift, drag.to + shift);
    };
    canvas.onpointerup = (event) => {
      if (drag && !drag.hasMoved && event.button === 0) select(this.card.labels[this.label[this.spanAt(event)]]?.[1]);
      drag = null;
    };
    canvas.onpointercancel = () => (drag = null);
    canvas.onpointerleave = () => (this.tip.hidden = true);
    // A bare wheel scrolls the page, until the timeline has been clicked.
    canvas.onwheel = (event) => {
      if (!event.ctrlKey && !event.metaKey && document.activeElement !== canvas) return;
      event.preventDefault();
      this.zoom(2 ** Math.max(-1, Math.min(1, event.deltaY / 200)), this.instantAt(event));
    };
    canvas.onkeydown = ({ key, ctrlKey, metaKey }) => {
      if (ctrlKey || metaKey) return;
      const shift = ({ ArrowLeft: -0.2, ArrowRight: 0.2 }[key] ?? 0) * (this.to - this.from);
      this.show(this.from + shift, this.to + shift);
      this.zoom({ "+": 0.5, "=": 0.5, "-": 2 }[key] ?? 1);
    };
  }

  zoom(factor, centre = (this.from + this.to) / 2) {
    this.show(centre - (centre - this.from) * factor, centre + (this.to - centre) * factor);
  }

  show(from, to) {
    const width = Math.min(this.extent, Math.max(100, to - from));
    this.from = Math.max(0, Math.min(from, this.extent - width));
    this.to = this.from + width;
    Object.assign(this.element.dataset, { from: this.from, to: this.to });
    this.paint();
  }

  instantAt(event) {
    return this.from + (event.offsetX - this.gutter) / this.pixelsPerNs;
  }

  // The span under the pointer, or one within two pixels; else -1.
  spanAt(event) {
    const lane = Math.floor((event.offsetY - AXIS_HEIGHT) / this.laneHeight);
    const at = this.instantAt(event);
    let [found, nearest] = [-1, 2 / this.pixelsPerNs];
    for (let index = 0; index < this.start.length && event.offsetX >= this.gutter; index++) {
      if (this.lane[index] !== lane) continue;
      const gap = Math.max(0, this.start[index] - at, at - this.start[index] - this.duration[index]);
      if (gap <= nearest) [found, nearest] = [index, gap];
    }
    return found;
  }

  describe(index, event) {
    this.tip.hidden = index < 0;
    if (index < 0) return;
    const [text, name] = this.card.labels[this.label[index]];
    const time = `${this.card.kinds[this.kind[index]][0]}: ${durationText(this.duration[index])}`;
    this.tip.textContent = [...new Set([text, name, time].filter(Boolean))].join("\n");
    this.tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - this.tip.offsetWidth - 20))}px`;
    this.tip.style.top = `${event.clientY + 14}px`;
  }

  paint() {
    const { canvas, card, laneHeight } = this;
    const width = this.element.clientWidth;
    const height = AXIS_HEIGHT + laneHeight * card.lanes.length;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    canvas.style.height = `${height}px`;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle", fillStyle: theme.text });
    this.gutter = 12 + Math.min(220, width / 3, Math.max(0, ...card.lanes.map((lane) => pen.measureText(lane).width)));
    this.pixelsPerNs = (width - this.gutter) / (this.to - this.from);
    const every = Math.ceil(13 / laneHeight);
    card.lanes.forEach((lane, index) => {
      if (index % every === 0) pen.fillText(lane, 0, AXIS_HEIGHT + (index + 0.5) * laneHeight, this.gutter - 12);
    });
    this.paintAxis(pen, width, height);
    this.paintSpans(pen, width);
  }

  paintAxis(pen, width, height) {
    const rough = 120 / this.pixelsPerNs;
    const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
    for (let at = Math.ceil(this.from / step) * step; at <= this.to; at += step) {
      const x = this.gutter + (at - this.from) * this.pixelsPerNs;
      const text = durationText(at, step);
      pen.fillStyle = theme.line;
      pen.fillRect(x, 0, 1, height);
      pen.fillStyle = theme.faint;
      if (x + 4 + pen.measureText(text).width < width) pen.fillText(text, x + 4, AXIS_HEIGHT / 2);
    }
  }

  paintSpans(pen, width) {
    const { card, laneHeight } = this;
    const colours = coloursOf(card.kinds.map(([, tone]) => tone));
    this.swatches.forEach((swatch, index) => (swatch.style.background = colours[index]));
    const lit = spotlight(card.labels.map(([, name]) => name));
    this.element.dataset.lit = lit?.size ?? 0;
    const barHeight = laneHeight - Math.min(4, laneHeight / 6);
    const slivers = new Slivers(pen, colours, barHeight);
    for (let index = 0; index < this.start.length; index++) {
      const left = this.gutter + Math.max(0, this.start[index] - this.from) * this.pixelsPerNs;
      const right = Math.min(width, this.gutter + (this.start[index] + this.duration[index] - this.from) * this.pixelsPerNs);
      if (right < left) continue;
      const [text, name] = card.labels[this.label[index]];
      const top = AXIS_HEIGHT + this.lane[index] * laneHeight;
      const isDim = Boolean(lit) && !lit.has(name);
      if (right - left < 1) {
        slivers.add(Math.floor(left), top, this.kind[index], right - left, isDim);
        continue;
      }
      Object.assign(pen, { globalAlpha: isDim ? DIMMED : 1, fillStyle: colours[this.kind[index]] });
      pen.fillRect(left, top, right - left - (right - left > 4 ? 0.7 : 0), barHeight);
      if (right - left > 14 && laneHeight > 15) {
        pen.fillStyle = inkOn(colours[this.kind[index]]);
        pen.fillText(endOf(pen, text, right - left - 6), left + 3, top + barHeight / 2 + 1);
      }
    }
    slivers.flush();
  }
}

// Spans thinner than a pixel share its column, each kind in proportion to its time.
class Slivers {
  constructor(pen, colours, height) {
    Object.assign(this, { pen, colours, height, x: -1, top: -1, isDim: true });
    this.widths = new Float64Array(colours.length);
  }

  add(x, top, kind, width, isDim) {
    if (x !== this.x || top !== this.top) this.flush();
    Object.assign(this, { x, top, isDim: this.isDim && isDim });
    this.widths[kind] += Math.max(width, 1e-9);
  }

  flush() {
    const total = this.widths.reduce((sum, width) => sum + width, 0);
    let { top } = this;
    this.pen.globalAlpha = (this.isDim ? DIMMED : 1) * Math.min(1, 0.45 + total);
    this.widths.forEach((width, kind) => {
      if (!width) return;
      this.pen.fillStyle = this.colours[kind];
      this.pen.fillRect(this.x, top, 1, (this.height * width) / total);
      top += (this.height * width) / total;
    });
    this.widths.fill(0);
    this.isDim = true;
  }
}

// As much of a text's end as fits, since a path says most at its end.
function endOf(pen, text, room) {
  const width = pen.measureText(text).width;
  if (width <= room) return text;
  const count = Math.floor((text.length * room) / width) - 3;
  return count > 3 ? `…${text.slice(-count)}` : "";
}
