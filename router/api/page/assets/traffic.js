// The figures and the charts of the whole router.

const CAUSES = {
  queue_full: ["queue full", "orange"],
  requests_per_minute: ["request limit", "purple"],
  tokens_per_minute: ["token limit", "teal"],
  slow_reader: ["slow reader", "olive"],
  other_limit: ["other limit", "warn"],
  api_key: ["wrong key", "blue"],
  unknown_model: ["unknown model", "brown"],
  context_length: ["too long", "good"],
  bad_request: ["bad request", "grey"],
};
const series = (name, color, value) => ({ name, color, value });
const hitRate = ({ counts }) => (counts?.prefix_hits ?? 0) / counts?.prefix_queries;
const errorRate = (usage) => total(usage?.outcomes, ERRORS) / total(usage?.outcomes);

function showTotals(now, minute) {
  const { outcomes, refusals, counts, first_token, inter_token } = minute;
  const errors = total(outcomes, ERRORS), refused = total(refusals), ended = total(outcomes);
  const loads = now.deployments.length ? now.deployments : [now];
  const load = (name) => whole(sum(loads.map((own) => own[name])));
  const tiles = [
    ["Requests/s", amount(rate(minute, ended)), `${whole(ended)} ended`],
    ["Errors", percent(errors / ended), `${whole(errors)} failed`, errors && "bad"],
    ["Refusals", percent(refused / ended), `${whole(refused)} refused`, refused && "warn"],
    ["First token, p50", seconds(quantile(first_token, 0.5)), `p99 ${seconds(quantile(first_token, 0.99))}`],
    ["Between tokens, p50", seconds(quantile(inter_token, 0.5)), `p99 ${seconds(quantile(inter_token, 0.99))}`],
    ["Output tokens/s", amount(rate(minute, counts?.generated_tokens)), `${amount(rate(minute, counts?.prompt_tokens))} in prompts`],
    ["Prefix cache hits", percent(hitRate(minute)), "of prompt tokens"],
    ["Running now", load("requests_running"), `${load("requests_waiting")} waiting`],
  ];
  update(byId("totals"), tiles.map(([name, value, note, color]) =>
    element("div", "", element("dt", "", name), element("dd", color, value), element("dd", "", note))));
}

function showTraffic(view) {
  const ending = (...names) => (bin) => rate(bin, total(bin.outcomes, names));
  const counted = (name) => (bin) => rate(bin, bin.counts?.[name]);
  const percentile = (name, fraction) => (bin) => quantile(bin[name], fraction);
  const latency = (name) => [series("p50", "blue", percentile(name, 0.5)), series("p99", "orange", percentile(name, 0.99))];
  const occurring = (all) => all.filter(({ value }) => value(view.whole));
  showCharts("traffic", [
    { title: "Requests a second", write: amount, isStacked: true, leastTop: 0.1, series: [
      series("answered", "blue", ending("stop", "length")),
      ...occurring([
        series("cancelled", "grey", ending("cancelled")),
        series("refused", "orange", (bin) => rate(bin, total(bin.refusals))),
        series("failed", "bad", ending(...ERRORS)),
      ]),
    ] },
    { title: "Errors and refusals a second", write: amount, isStacked: true, isRare: true, leastTop: 0.1, series: occurring([
      series("error", "pink", ending("error")),
      series("unavailable", "bad", ending("unavailable")),
      ...Object.entries(CAUSES).map(([cause, [name, color]]) => series(name, color, (bin) => rate(bin, bin.refusals?.[cause]))),
    ]) },
    { title: "Time to first token", write: seconds, leastTop: 0.004, series: [
      ...latency("first_token"), series("queue p99", "grey", percentile("queue_time", 0.99)),
    ] },
    { title: "Time between tokens", write: seconds, leastTop: 0.004, series: latency("inter_token") },
    { title: "Tokens a second", write: amount, leastTop: 4, series: [
      series("output", "blue", counted("generated_tokens")), series("prompt", "teal", counted("prompt_tokens")),
    ] },
    { title: "Sequences", write: amount, isStacked: true, leastTop: 4, series: [
      series("running", "blue", (bin) => mean(bin, bin.running)), series("waiting", "orange", (bin) => mean(bin, bin.waiting)),
    ] },
    { title: "Caches", write: percent, leastTop: 1, series: [
      series("fullest KV cache", "blue", (bin) => mean(bin, bin.kv_cache_usage)), series("prefix hits", "teal", hitRate),
    ] },
    { title: "Setbacks a second", write: amount, isStacked: true, isRare: true, leastTop: 0.1, series: occurring([
      series("lost their worker", "pink", counted("interruptions")),
      series("preempted", "orange", counted("preemptions")),
      series("sent to the fallback", "purple", counted("forwarded")),
    ]) },
  ], view);
}
