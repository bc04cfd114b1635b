// Cards as plotly figures. Each builder returns the traces, the layout, and how to find the
// name of a clicked point. `lit` is the set of names that stand out, or null.

const UNITS = {
  number: { ticks: "~g", hover: ".4~g" },
  count: { ticks: ",~g", hover: ",~g" },
  share: { ticks: ".3~p", hover: ".3~p" },
  ratio: { ticks: ",~g", hover: ",.3~r", suffix: "x" },
  ns: { ticks: "~s", hover: ".3~s", suffix: "s", scale: 1e-9 },
  bytes: { ticks: "~s", hover: ".3~s", suffix: "B" },
  "bytes/s": { ticks: "~s", hover: ".3~s", suffix: "B/s" },
  "flop/s": { ticks: "~s", hover: ".3~s", suffix: "FLOP/s" },
};
const DIMMED = 0.18;
const HEIGHT = 340;
const MOST_TICKS = 40;
const MOST_TICK_LINES = 4;
const LEGEND_LETTERS = 26;
const LETTER_WIDTH = 7;

// plotly reads a few HTML tags in every label.
function inert(text) {
  const entities = { "&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": "<br>" };
  return String(text).replace(/[&<>\n]/g, (character) => entities[character]);
}

function scaled(values, unit) {
  const scale = UNITS[unit].scale ?? 1;
  return values.map((value) => (value === null ? null : value * scale));
}

function hoverOf(variable, unit) {
  return `%{${variable}:${UNITS[unit].hover}}${UNITS[unit].suffix ?? ""}`;
}

// Returns an axis's layout, and how to place and describe values on it.
function axisOf(axis, values, letter) {
  const layout = {
    title: { text: inert(axis.title), standoff: 8 },
    automargin: true,
    ticklabelstandoff: 4,
    minorloglabels: "complete",
    gridcolor: theme.line,
    zerolinecolor: theme.line,
  };
  const unit = UNITS[axis.unit];
  if (!unit) return categoryAxis(layout, [...new Set(values)], letter);
  const sizes = values.filter((value) => value > 0);
  const [least, most] = [sizes.reduce((a, b) => Math.min(a, b), Infinity), sizes.reduce((a, b) => Math.max(a, b), 0)];
  const decades = Math.log10(most / least);
  Object.assign(layout, { type: axis.is_log ? "log" : "linear", tickformat: unit.ticks, ticksuffix: unit.suffix });
  // Nobody should have to count zeros.
  const smallestTick = axis.is_log ? least : values.reduce((a, b) => Math.max(a, Math.abs(b)), 0);
  if (axis.unit === "number" && smallestTick > 0 && smallestTick < 1e-3) {
    Object.assign(layout, { tickformat: axis.is_log ? ".3~e" : "", exponentformat: "e" });
  }
  // plotly gives a lone value a decade on each side or, on a linear axis, ticks that all read alike.
  if (axis.is_log) layout.dtick = decades > 2.5 ? Math.ceil(decades / 8) : decades > 0.7 || !decades ? "D2" : undefined;
  else if (axis.unit === "count" && new Set(values).size <= 10) layout.tickvals = [...new Set(values)];
  else if (!decades) layout.rangemode = "tozero";
  const title = axis.title ? `${inert(axis.title).replaceAll("%", "&#37;")}: ` : "";
  return { layout, place: (part) => scaled(part, axis.unit), hover: title + hoverOf(letter, axis.unit) };
}

// Categories are placed by number, since plotly would take "1" or "2026-01" for something else.
function categoryAxis(layout, labels, letter) {
  const places = new Map(labels.map((label, index) => [label, index]));
  const every = Math.ceil(labels.length / MOST_TICKS);
  const tickvals = [...labels.keys()].filter((index) => index % every === 0);
  const ends = [-0.5, labels.length - 0.5];
  const short = shortened(labels.map(String));
  Object.assign(layout, {
    tickvals,
    ticktext: tickvals.map((index) => inert(short[index])),
    range: letter === "y" ? ends.reverse() : ends,
    ticklabeloverflow: "allow",
    showgrid: false,
    zeroline: false,
  });
  return { layout, place: (part) => part.map((label) => places.get(label)), count: labels.length };
}

// plotly would turn every layer's number on its side for the sake of a few words, such as "embed".
// Here the numbers keep the first line, and each word takes the first line below that has room.
function uprightTicks(ticktext, pixelsPerTick) {
  const isNumber = (text) => /^\d+$/.test(text);
  const numbers = ticktext.filter(isNumber);
  if (numbers.length < 2) return {};
  const widthOf = (text) => (LETTER_WIDTH * text.length + 4) / pixelsPerTick;
  const every = Math.ceil(Math.max(...numbers.map(widthOf)));
  const lineEnds = [];
  let counted = 0;
  const texts = ticktext.map((text, at) => {
    if (isNumber(text)) return counted++ % every ? "" : text;
    const half = widthOf(text) / 2;
    if (half <= 0.5) return text;
    const line = [...lineEnds, -Infinity].findIndex((end) => end <= at - half);
    lineEnds[line] = at + half;
    return " <br>".repeat(line + 1) + text;
  });
  return lineEnds.length > MOST_TICK_LINES ? {} : { ticktext: texts, tickangle: 0 };
}

// Drops the leading parts of a path while they say nothing, and cuts what is still long.
function shortened(labels) {
  let short = labels;
  for (let round = 0; round < 3 && short.some((label) => label.length > 14); round++) {
    // A head that a long path can spare goes from the short ones too.
    const heads = new Set(short.map((label) => label.match(/^[A-Za-z_]\w*\.(?=[A-Za-z_]\w*[./])/)?.[0]));
    heads.delete("aten.");
    const shorter = short.map((label) => label.replace(/^\w+\.(?=[A-Za-z_])/, (head) => (heads.has(head) ? "" : head)));
    if (new Set(shorter).size === new Set(labels).size) short = shorter;
  }
  return short.map((label) => (label.length > 38 ? `…${label.slice(-37)}` : label));
}

function heightFor(rows) {
  return Math.max(HEIGHT, 90 + 17 * Math.min(rows ?? 0, MOST_TICKS));
}

// A legend that wraps has columns as wide as its longest entry, and takes its room from the plot.
function legendHeight(labels, width) {
  const widths = labels.map((label) => 45 + LETTER_WIDTH * label.length);
  if (widths.reduce((a, b) => a + b, 0) < width) return 0;
  const columns = Math.max(1, Math.floor(width / Math.max(...widths)));
  return 20 * (Math.ceil(labels.length / columns) - 1);
}

function withoutMiddle(text) {
  const half = LEGEND_LETTERS / 2;
  return text.length > LEGEND_LETTERS + 1 ? `${text.slice(0, half)}…${text.slice(-half)}` : text;
}

function chartFigure(card, lit, width) {
  const labels = card.series.map((series) => series.label);
  const short = labels.map(withoutMiddle);
  const entries = labels.length > 3 && new Set(short).size === labels.length ? short : labels;
  const hasLegend = labels.length > 1 && labels.length <= 12;
  const [x, y] = ["x", "y"].map((letter) => axisOf(card[letter], card.series.flatMap((series) => series[letter]), letter));
  if (x.count) Object.assign(x.layout, uprightTicks(x.layout.ticktext, (width - 100) / x.layout.ticktext.length));
  const usualTones = { guide: "faint", star: "bad" };
  const colours = coloursOf(card.series.map((series) => series.tone ?? usualTones[series.mark]));
  const largest = card.series.flatMap((series) => series.sizes ?? []).reduce((a, b) => Math.max(a, b), 0);
  const nameAt = (series, index) => (Array.isArray(series.names) ? series.names[index] : series.names);
  const traces = card.series.map((series, number) => {
    const colour = colours[number];
    const text = series.x.map((_, index) => {
      const categories = [x.count && series.x[index], y.count && series.y[index]];
      const lines = [nameAt(series, index), ...categories, series.label, series.tips?.[index]];
      return inert([...new Set(lines.filter(Boolean))].join("\n"));
    });
    const trace = {
      name: inert(entries[number]),
      x: x.place(series.x),
      y: y.place(series.y),
      hovertext: text,
      hovertemplate: ["%{hovertext}", x.hover, y.hover].filter(Boolean).join("<br>") + "<extra></extra>",
      ...markOf(series, colour, largest, Boolean(y.count)),
    };
    if (lit && Array.isArray(series.names)) {
      trace.selectedpoints = [...series.names.keys()].filter((index) => lit.has(series.names[index]));
      trace.unselected = { marker: { opacity: DIMMED } };
      if (trace.mode?.includes("lines")) trace.selected = { marker: { size: 11 } };
    } else if (lit && series.names) {
      trace.opacity = lit.has(series.names) ? 1 : DIMMED;
    }
    return trace;
  });
  const layout = {
    xaxis: x.layout,
    yaxis: y.layout,
    height: heightFor(y.count) + (hasLegend ? legendHeight(entries, width - 100) : 0),
    barmode: card.is_stacked ? "relative" : "group",
    showlegend: hasLegend,
  };
  return { traces, layout, nameOf: (point) => nameAt(card.series[point.curveNumber], point.pointNumber) };
}

function markOf(series, color, largest, liesFlat) {
  if (series.mark === "bars") return { type: "bar", orientation: liesFlat ? "h" : "v", marker: { color } };
  if (series.mark === "guide") return { mode: "lines", line: { color, dash: "dash", width: 1.5 } };
  const outline = { color: theme.card, width: 1 };
  if (series.mark === "star") return { mode: "markers", marker: { color, symbol: "star", size: 17, line: outline } };
  if (series.mark === "points") {
    const size = series.sizes?.map((area) => 6 + 24 * Math.sqrt(area / (largest || 1))) ?? (series.x.length > 300 ? 5 : 9);
    return { mode: "markers", marker: { color, size, opacity: 0.8, line: outline } };
  }
  // Only a marker can be clicked or stand out.
  const hasMarkers = series.x.length <= 40 || Array.isArray(series.names);
  return {
    mode: hasMarkers ? "lines+markers" : "lines",
    line: { color, width: 1.8, shape: series.mark === "steps" ? "hv" : "linear" },
    marker: { color, size: series.x.length <= 80 ? 5 : 3 },
  };
}

function heatFigure(card, lit) {
  const x = axisOf(card.x, card.columns, "x");
  const y = axisOf({ title: "", unit: "name" }, card.rows, "y");
  const { unit, is_log: isLog } = card.colour;
  const values = card.values.map((row) => scaled(row, unit));
  // On a log scale, zero takes the colour of the least.
  const least = card.ends?.[0] ?? values.flat().reduce((a, b) => (b > 0 ? Math.min(a, b) : a), Infinity);
  const colorbar = { title: { text: inert(card.colour.title), side: "right" }, thickness: 12, outlinewidth: 0 };
  const hasLog = isLog && least < Infinity;
  const z = hasLog ? values.map((row) => row.map((v) => (v === null ? null : Math.log10(Math.max(v, least))))) : values;
  const tick = (power) => (unit === "share" ? `${Number(`1e${power + 2}`)}%` : `1e${power}${UNITS[unit].suffix ?? ""}`);
  const most = card.ends?.[1] ?? values.flat().reduce((a, b) => Math.max(a, b), 0);
  const [low, high] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  const every = Math.ceil((high - low + 1) / 8);
  const powers = Array.from({ length: 9 }, (_, index) => low + index * every);
  const trace = {
    type: "heatmap",
    x: x.place(card.columns),
    y: y.place(card.rows),
    z,
    zmin: hasLog ? low : Math.min(0, values.flat().reduce((a, b) => Math.min(a, b), 0)),
    zmax: hasLog ? Math.max(high, low + 1) : most > 0 ? most : 1,
    customdata: values,
    hovertext: card.rows.map((row) => card.columns.map((column) => inert(x.count ? `${row}\n${column}` : row))),
    hovertemplate: ["%{hovertext}", x.hover, hoverOf("customdata", unit)].filter(Boolean).join("<br>") + "<extra></extra>",
    hoverongaps: false,
    colorscale: theme.heat.map((colour, index) => [index / (theme.heat.length - 1), colour]),
    colorbar: hasLog
      ? { ...colorbar, tickvals: powers, ticktext: powers.map(tick) }
      : { ...colorbar, tickformat: UNITS[unit].ticks, ticksuffix: UNITS[unit].suffix },
  };
  const shapes = [...card.names.keys()]
    .filter((row) => lit?.has(card.names[row]))
    .map((row) => ({ type: "rect", xref: "paper", x0: 0, x1: 1, y0: row - 0.5, y1: row + 0.5, line: { color: theme.accent, width: 2 } }));
  const layout = { xaxis: { ...x.layout, showgrid: false, zeroline: false }, yaxis: y.layout, height: heightFor(y.count), shapes };
  return { traces: [trace], layout, nameOf: (point) => card.names[point.y] };
}

function pieFigure(card) {
  const trace = {
    type: "pie",
    hole: 0.5,
    sort: false,
    direction: "clockwise",
    labels: card.labels.map(inert),
    values: scaled(card.values, card.unit),
    textposition: "inside",
    insidetextorientation: "horizontal",
    texttemplate: "%{percent:.1%}",
    hovertemplate: `%{label}<br>${hoverOf("value", card.unit)}, %{percent:.1%}<extra></extra>`,
    marker: { colors: coloursOf(card.labels.map(() => null)), line: { color: theme.card, width: 1.5 } },
  };
  const layout = { height: HEIGHT, uniformtext: { minsize: 11, mode: "hide" }, legend: { y: 0.5 } };
  return { traces: [trace], layout, nameOf: () => null };
}

function icicleFigure(card, lit) {
  // Things of one kind share a colour, whichever layer they are in. The largest get the first ones.
  const kindOf = (node) => node.label.replace(/\d+/g, "");
  const named = card.nodes.filter((node) => node.parent !== null && node.name);
  const kinds = [...new Set(named.sort((a, b) => b.value - a.value).map(kindOf))];
  const colours = coloursOf(kinds.map(() => null));
  const colourOf = (node) => colours[kinds.indexOf(kindOf(node))] ?? theme.muted;
  // plotly draws nothing if rounding leaves children a hair above their parent.
  const own = card.nodes.map((node) => node.value);
  for (const node of card.nodes) if (node.parent !== null) own[node.parent] -= node.value;
  const fills = card.nodes.map((node) => (lit && !lit.has(node.name) ? theme.line : colourOf(node)));
  const trace = {
    type: "icicle",
    ids: card.nodes.map((_, index) => `n${index}`),
    parents: card.nodes.map((node) => (node.parent === null ? "" : `n${node.parent}`)),
    labels: shortened(card.nodes.map((node) => node.label)).map(inert),
    values: own.map((value) => Math.max(0, value)),
    customdata: scaled(card.nodes.map((node) => node.value), card.unit),
    hovertext: card.nodes.map((node) => inert(node.name ?? node.label)),
    hovertemplate: `%{hovertext}<br>${hoverOf("customdata", card.unit)}, %{percentRoot:.1%}<extra></extra>`,
    texttemplate: "%{label}<br>%{percentRoot:.1%}",
    sort: false,
    maxdepth: 4,
    tiling: { orientation: "v", pad: 1 },
    leaf: { opacity: 1 },
    insidetextfont: { color: fills.map(inkOn) },
    marker: { colors: fills, line: { color: theme.card, width: 0.5 } },
  };
  const layout = { height: 300, uniformtext: { minsize: 10, mode: "hide" } };
  return { traces: [trace], layout, nameOf: (point) => card.nodes[point.pointNumber]?.name };
}

function drawChart(element, card, names) {
  const build = { Chart: chartFigure, Heat: heatFigure, Pie: pieFigure, Icicle: icicleFigure }[card.type];
  let figure;
  let shown = "";

  function paint() {
    const lit = spotlight(names);
    const state = [theme.isDark, element.clientWidth, ...(lit ?? [])].join(" ");
    if (state === shown) return;
    shown = state;
    figure = build(card, lit, element.clientWidth);
    // An icicle stays where the reader has zoomed it.
    if (card.type === "Icicle") figure.traces[0].level = element.data?.[0].level;
    const itemsizing = card.series?.some((series) => series.sizes) ? "constant" : "trace";
    const layout = {
      paper_bgcolor: theme.card,
      plot_bgcolor: theme.card,
      font: { color: theme.text, family: "system-ui, sans-serif", size: 12 },
      hoverlabel: { bgcolor: theme.card, bordercolor: theme.line, font: { color: theme.text }, align: "left" },
      hovermode: "closest",
      legend: { orientation: "h", traceorder: "normal", itemsizing, x: 0, y: 1, yanchor: "bottom" },
      margin: { l: 10, r: 14, t: 24, b: 10 },
      modebar: { bgcolor: theme.card, color: theme.muted, activecolor: theme.text },
      uirevision: true,
      ...figure.layout,
    };
    const modeBarButtons = [figure.layout.xaxis ? ["zoom2d", "pan2d", "resetScale2d", "toImage"] : ["toImage"]];
    // Once the window is resized, plotly takes its height from the element.
    element.style.height = `${layout.height}px`;
    Plotly.react(element, figure.traces, layout, { responsive: true, displaylogo: false, modeBarButtons });
  }

  paint();
  // plotly is still handling the click, and must finish before its figure changes.
  element.on("plotly_click", ({ points }) => {
    const name = figure.nameOf(points[0]);
    setTimeout(() => select(name));
  });
  const countLit = () => (element.dataset.lit = spotlight(names)?.size ?? 0);
  countLit();
  follow(() => {
    countLit();
    drawSoon(element, paint);
  });
  addEventListener("resize", () => drawSoon(element, paint));
  painters.push(paint);
}
