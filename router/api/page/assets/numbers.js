// Adding up the history's points, and writing numbers. An unknown value is NaN.

const MOST_BINS = 120, POINT_S = 5;
const ERRORS = ["unavailable", "error"];
let boundsS = []; // where the histograms' buckets end

const sum = (values) => values.reduce((total, value) => total + value, 0);
const total = (counts, names = Object.keys(counts ?? {})) => sum(names.map((name) => counts?.[name] ?? 0));

// Sums have no prototype, since their keys are names that someone chose.
function addTo(sums, values) {
  for (const [name, value] of Object.entries(values)) {
    sums[name] = typeof value === "object" ? addTo(sums[name] ?? Object.create(null), value) : (sums[name] ?? 0) + value;
  }
  return sums;
}

// The sum of some points. Its gauges are sums too, which `mean` divides.
function merge(points) {
  const sums = points.reduce(addTo, Object.create(null));
  const endS = points.at(-1)?.time_s;
  return Object.assign(sums, { size: points.length, startS: endS - sums.span_s, endS });
}

const mean = (bin, value) => (value ?? 0) / bin.size;
const rate = (bin, count) => (count ?? 0) / bin.span_s;

// The chosen time span, as a whole and in bins. A point's number decides its bin, so a full bin never changes.
function viewOf(points, nowS, spanS) {
  const shown = points.filter((point) => point.time_s > nowS - spanS);
  const pointsInBin = Math.ceil(spanS / POINT_S / MOST_BINS);
  const bins = [...Map.groupBy(shown, (point) => Math.floor(point.number / pointsInBin)).values()].map(merge);
  const outages = shown.filter((point) => !point.ready);
  return { startS: nowS - spanS, endS: nowS, bins, whole: merge(shown), outages };
}

function quantile(counts, fraction) {
  let rank = fraction * total(counts);
  for (const [key, count] of Object.entries(counts ?? {})) { // whole numbers as keys come in rising order
    const index = Number(key), startS = boundsS[index - 1] ?? 0, endS = boundsS[index] ?? startS;
    if (rank <= count) return startS + ((endS - startS) * rank) / count;
    rank -= count;
  }
  return NaN;
}

const known = (write) => (value) => (Number.isFinite(value) ? write(value) : "–");
const digits = (value, count = 3) => String(Number(value.toPrecision(count)));
const percent = known((value) => `${digits(100 * value, value < 0.995 ? 2 : 3)}%`);
const seconds = known((value) => (value && value < 0.9995 ? `${digits(1000 * value)} ms` : `${digits(value)} s`));
const whole = known((value) => value.toLocaleString("en"));
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const amount = known((value) => {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 3);
  return `${digits(value / 1000 ** power, value < 1 ? 2 : 3)}${["", "k", "M", "G"][power]}`;
});

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const clock = (timeS) => new Date(timeS * 1000).toTimeString().slice(0, 8);

function moment(timeS) {
  const date = new Date(timeS * 1000), isToday = date.toDateString() === new Date().toDateString();
  return isToday ? clock(timeS) : `${date.toLocaleDateString(undefined, { month: "short", day: "numeric" })}, ${clock(timeS)}`;
}
