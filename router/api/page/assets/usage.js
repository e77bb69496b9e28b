// Deployments side by side, their rollouts, and tenants.

const FEWEST_TO_COMPARE = 10; // requests above the percentile, on each side
const NOTABLE_CHANGE = 0.2;

const usageColumns = [
  ["requests", ({ usage }) => whole(total(usage?.outcomes)), "number"],
  ["errors", ({ usage }) => colored(errorRate(usage) ? "bad" : "", percent(errorRate(usage))), "number"],
  ["prompt\ntokens", ({ usage }) => amount(usage?.tokens?.prompt_tokens ?? 0), "number"],
  ["cache\nhits", ({ usage }) => percent(usage?.tokens?.cached_tokens / usage?.tokens?.prompt_tokens), "number"],
  ["output\ntokens", ({ usage }) => amount(usage?.tokens?.completion_tokens ?? 0), "number"],
  ...[["first token", "first_token"], ["per token", "per_token"]].flatMap(([heading, name]) =>
    [50, 99].map((rank) => [`${heading}\np${rank}`, (row) => latencyCell(row, name, rank / 100), "number"])),
];

function latencyCell({ usage, baseline }, name, fraction) {
  const valueS = quantile(usage?.[name], fraction);
  const requests = Math.min(total(usage?.[name]), total(baseline?.[name]));
  if (requests * (1 - fraction) < FEWEST_TO_COMPARE) return seconds(valueS);
  const change = valueS / quantile(baseline[name], fraction) - 1;
  const color = change > NOTABLE_CHANGE ? "bad" : change < -NOTABLE_CHANGE ? "good" : "faint";
  return [seconds(valueS), element("small", color, `${change < 0 ? "−" : "+"}${Math.round(100 * Math.abs(change))}%`)];
}

// Those that exist, and those that served in the time span and have since been removed.
function deploymentRows(now, { deployments: usages }) {
  const removed = Object.keys(usages ?? {}).filter((id) => !now.deployments.some((own) => own.id === id))
    .map((id) => ({ id, name: id.slice(0, id.lastIndexOf("@")), state: "removed" }));
  const number = ({ id }) => Number(id.slice(id.lastIndexOf("@") + 1));
  const all = [...now.deployments, ...removed].sort((a, b) => number(a) - number(b));
  return all.map((own, index) => {
    const [largest] = now.deployments.filter(({ name }) => name === own.name).sort((a, b) => b.share - a.share);
    const baseline = largest && largest !== own ? usages?.[largest.id] : null;
    return { ...own, color: COLORS[index % COLORS.length], usage: usages?.[own.id], baseline };
  }).sort((a, b) => a.name.localeCompare(b.name));
}

function showDeployments(now, view) {
  const rows = deploymentRows(now, view.whole);
  const ifPresent = (cell) => (own) => (own.state === "removed" ? null : cell(own));
  const origin = ({ source, quantization, checkpoint }) => {
    const line = element("small", "faint source", [quantization, source].filter(Boolean).join(" · "));
    line.title = source ? `${source}, checkpoint ${checkpoint}` : "";
    return line;
  };
  fill("deployments", rows, [
    ["deployment", (own) => [dot(own.color), element("b", "", own.id), origin(own)]],
    ["state", (own) => badge(own.state === "serving" && !own.ready ? "not ready" : own.state)],
    ["share", ifPresent((own) => meter(own.share, own.color)), "number"],
    ["running", ifPresent((own) => whole(own.requests_running)), "number"],
    ["waiting", ifPresent((own) => whole(own.requests_waiting)), "number"],
    ["KV\ncache", ifPresent((own) => percent(own.kv_cache_usage)), "number"],
    ...usageColumns,
  ], "Nothing is deployed.");
  byId("comparison").hidden = rows.length < 2;
  if (rows.length < 2) return;
  const each = (value) => rows.map(({ id, color }) => series(id, color, (bin) => value(bin.deployments?.[id], bin)));
  showCharts("comparison", [
    { title: "Requests a second", write: amount, isStacked: true, leastTop: 0.1, series: each((usage, bin) => rate(bin, total(usage?.outcomes))) },
    { title: "Errors", write: percent, leastTop: 0.01, series: each(errorRate) },
    { title: "Time to first token, p50", write: seconds, leastTop: 0.004, series: each((usage) => quantile(usage?.first_token, 0.5)) },
    { title: "Time per token, p50", write: seconds, leastTop: 0.004, series: each((usage) => quantile(usage?.per_token, 0.5)) },
  ], view);
}

function showRollouts({ rollouts }) {
  fill("rollouts", rollouts.toReversed(), [
    ["deployment", (own) => own.deployment || "–"],
    ["state", (own) => badge(own.state)],
    ["detail", (own) => own.detail, "prose"],
  ], "Nothing has been deployed since the cluster started.");
}

function showTenants(view) {
  const rows = Object.entries(view.whole.tenants ?? {}).map(([name, usage]) => ({ name, usage }))
    .sort((a, b) => total(b.usage.outcomes) - total(a.usage.outcomes));
  const requests = (name) => (bin) => rate(bin, total(bin.tenants?.[name]?.outcomes));
  const top = Math.max(...rows.map(({ name }) => Math.max(...view.bins.map(requests(name)))));
  const refusals = ({ usage }) => Object.entries(usage.refusals ?? {}).sort((a, b) => b[1] - a[1])
    .map(([cause, count]) => `${whole(count)} ${CAUSES[cause][0]}`).join(", ");
  fill("tenants", rows, [
    ["tenant", ({ name }) => element("b", "", name)],
    ["requests over time", ({ name }) => sparkline(view, requests(name), top)],
    ...usageColumns,
    ["refusals", (row) => (refusals(row) ? colored("warn", refusals(row)) : "–")],
  ]);
}
