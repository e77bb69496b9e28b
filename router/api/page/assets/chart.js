// Charts over time. A chart is {title, write, series, isStacked, isRare, leastTop}, and a series is {name, color, value(bin)}.
// Legends give the values of the whole time span, or of the moment that the mouse points at in any chart. For rare
// events they give counts, which say more than tiny rates.

const PLOT = { left: 50, right: 4, top: 12, bottom: 120, height: 140 };
const TIME_TICKS_S = [60, 120, 300, 600, 900, 1800];
const drawn = new Map(); // by figure: its chart, its view, and its scale of time
let pointedAt = null; // from 0 at a chart's left end to 1 at its right

// Round values from zero to at least `top`.
function valueTicks(top) {
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const step = [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((step) => 4 * step >= top * 0.999);
  return Array.from({ length: Math.ceil((top * 0.999) / step) + 1 }, (_, index) => index * step);
}

function axes(chart, view, ticks, x, y) {
  const right = x(view.endS), parts = [];
  for (const value of ticks) {
    parts.push(shape("line", { class: "grid", x1: PLOT.left, x2: right, y1: y(value), y2: y(value) }));
    parts.push(shape("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, chart.write(value)));
  }
  const stepS = TIME_TICKS_S.find((stepS) => x(view.startS + stepS) - PLOT.left > 48) ?? TIME_TICKS_S.at(-1);
  for (let timeS = Math.ceil(view.startS / stepS) * stepS; x(timeS) < right - 11; timeS += stepS) {
    parts.push(shape("line", { class: "grid", x1: x(timeS), x2: x(timeS), y1: PLOT.bottom, y2: PLOT.bottom + 4 }));
    parts.push(shape("text", { x: x(timeS), y: PLOT.height - 5, "text-anchor": "middle" }, clock(timeS).slice(0, 5)));
  }
  return parts;
}

function incidents({ outages, losses, startS }, x) {
  const band = ({ time_s, span_s }) => `M${x(time_s - span_s)},${PLOT.top}H${x(time_s)}V${PLOT.bottom}H${x(time_s - span_s)}Z`;
  const line = ({ time_s }) => `M${x(time_s)},${PLOT.top}V${PLOT.bottom}`;
  return [
    shape("path", { class: "outage", d: outages.map(band).join("") }),
    shape("path", { class: "loss", d: losses.filter((loss) => loss.time_s > startS).map(line).join("") }),
  ];
}

// A line that breaks where a value is unknown. A value between two such breaks is a dot.
function curve(bins, values, x, y) {
  return bins.map((bin, index) => {
    if (!Number.isFinite(values[index])) return "";
    const at = `${x((bin.startS + bin.endS) / 2)},${y(values[index])}`;
    return Number.isFinite(values[index - 1]) ? `L${at}` : `M${at}h0.5`;
  }).join("");
}

// The area between two staircases.
function area(bins, lows, highs, x, y) {
  const corners = (values) => bins.flatMap((bin, index) => [bin.startS, bin.endS].map((timeS) => `${x(timeS)},${y(values[index])}`));
  return bins.length ? `M${[...corners(highs), ...corners(lows).reverse()].join("L")}Z` : "";
}

function timeScale({ startS, endS }, left, right) {
  return (timeS) => Math.round(10 * (left + (Math.max(timeS - startS, 0) / (endS - startS)) * (right - left))) / 10;
}

function draw(figure, chart, view) {
  const plot = figure.querySelector("svg"), zeros = view.bins.map(() => 0), rows = [];
  for (const { value } of chart.series) {
    const below = (chart.isStacked && rows.at(-1)) || zeros;
    rows.push(view.bins.map((bin, index) => below[index] + value(bin)));
  }
  const ticks = valueTicks(Math.max(chart.leastTop, ...rows.flat().filter(Number.isFinite)));
  const x = timeScale(view, PLOT.left, plot.clientWidth - PLOT.right);
  const y = (value) => Math.round(10 * (PLOT.bottom - (value / ticks.at(-1)) * (PLOT.bottom - PLOT.top))) / 10;
  const paths = chart.series.map(({ color }, index) => shape("path", chart.isStacked
    ? { class: `area ${color}`, d: area(view.bins, rows[index - 1] ?? zeros, rows[index], x, y) }
    : { class: `curve ${color}`, d: curve(view.bins, rows[index], x, y) }));
  const pointer = shape("line", { class: "pointer", y1: PLOT.top, y2: PLOT.bottom });
  plot.replaceChildren(...axes(chart, view, ticks, x, y), ...paths.reverse(), ...incidents(view, x), pointer);
  drawn.set(figure, { chart, view, x });
  showLegend(figure);
}

function showLegend(figure) {
  const { chart, view, x } = drawn.get(figure), pointer = figure.querySelector(".pointer");
  const timeS = view.startS + pointedAt * (view.endS - view.startS);
  const bin = pointedAt !== null && view.bins.find((bin) => bin.startS - 1 <= timeS && timeS <= bin.endS);
  pointer.setAttribute("visibility", bin ? "visible" : "hidden");
  for (const end of ["x1", "x2"]) pointer.setAttribute(end, x(timeS));
  update(figure.querySelector("figcaption"), [colored("", chart.title), colored("faint", bin ? clock(bin.endS) : "")]);
  const shown = bin || view.whole;
  const write = chart.isRare ? (perS) => `${whole(Math.round(perS * shown.span_s))}×` : chart.write;
  const entries = chart.series.map(({ name, color, value }) =>
    colored("", dot(color), `${name} `, element("b", "", write(value(shown)))));
  update(figure.querySelector(".legend"), entries.length ? entries : [colored("faint", "None in this time span.")]);
}

function newFigure(title) {
  const plot = shape("svg", { class: "plot", role: "img", "aria-label": title });
  const point = (fraction) => {
    pointedAt = fraction;
    for (const figure of drawn.keys()) showLegend(figure);
  };
  plot.addEventListener("pointerleave", () => point(null));
  plot.addEventListener("pointermove", ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    point((clientX - left - PLOT.left) / (width - PLOT.left - PLOT.right));
  });
  return element("figure", "card", element("figcaption"), plot, element("div", "legend"));
}

function showCharts(id, charts, view) {
  const parent = byId(id);
  if (!parent.children.length) parent.append(...charts.map((chart) => newFigure(chart.title)));
  charts.forEach((chart, index) => draw(parent.children[index], chart, view));
}

// A small chart without axes, for a table. Those of one column share their `top`, so that rows can be compared.
function sparkline(view, value, top, color = "blue") {
  const x = timeScale(view, 0, 130), y = (value) => (19 - 18 * Math.min(value / (top || 1), 1)).toFixed(1);
  const d = area(view.bins, view.bins.map(() => 0), view.bins.map(value), x, y);
  return shape("svg", { class: `spark ${color}`, "aria-hidden": true },
    shape("line", { class: "grid", x1: 0, x2: 130, y1: 19.5, y2: 19.5 }), shape("path", { class: "area", d }));
}
