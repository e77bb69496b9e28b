"use strict";
// Whatever comes from the cluster enters the page as a text node, and is never parsed as HTML.

const REFRESH_MS = 1000, TIMEOUT_MS = 5000, RATE_S = 5, HISTORY_S = 300, HOTTEST = 3;
const byId = (id) => document.getElementById(id);
const percent = (part, whole) => (Number(whole) ? `${Math.round((100 * part) / whole)}%` : "-");
let samples = [], load = [];

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children); // a string becomes a text node
  return node;
}

function fill(id, headings, rows) {
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, String(cell))));
  byId(id).replaceChildren(...(rows.length ? [row("th", headings), ...rows.map((cells) => row("td", cells))] : []));
}

function showTrouble(lines) {
  byId("trouble").textContent = lines.join("\n");
  byId("trouble").hidden = !lines.length;
}

function showState(text) {
  byId("state").textContent = text;
  byId("state").classList.toggle("bad", text !== "ready");
}

function showRates(status) {
  const now = { s: performance.now() / 1000, offered: status.offered, generated: status.generated };
  samples = samples.filter((old) => old.s > now.s - HISTORY_S && old.offered <= now.offered); // a router may restart
  const then = samples.find((old) => old.s > now.s - RATE_S) ?? samples.at(-1);
  const rate = (name) => (then ? (now[name] - then[name]) / (now.s - then.s) : 0);
  now.qps = rate("offered");
  samples.push(now);
  const top = Math.max(1, ...samples.map((sample) => sample.qps)), spanS = Math.max(now.s - samples[0].s, 30);
  const points = samples.map((own) => `${300 * (1 - (now.s - own.s) / spanS)},${99 - (97 * own.qps) / top}`);
  byId("qps").setAttribute("points", points.join(" "));
  byId("qps-scale").textContent = `The last ${Math.round(spanS)} s, from 0 to ${top.toFixed(1)}.`;
  const totals = {
    "requests/s": now.qps.toFixed(1),
    "tokens/s": rate("generated").toFixed(0),
    running: status.requests_running,
    waiting: status.requests_waiting,
    "KV cache": percent(status.kv_cache_usage, 1),
  };
  const entry = ([name, value]) => element("div", element("dt", name), element("dd", String(value)));
  byId("totals").replaceChildren(...Object.entries(totals).map(entry));
}

function showLoad(layers) {
  const canvas = byId("heat"), mean = (rows) => rows.reduce((sum, count) => sum + count) / rows.length || 1;
  load = layers.map((rows) => { const usual = mean(rows); return rows.map((count) => count / usual); });
  canvas.hidden = !load.length;
  byId("heat-note").textContent = load.length
    ? `Layers run down and experts across. White is idle, and the darkest has ${HOTTEST} times its layer's mean or more.`
    : "No rows have been counted yet.";
  if (!load.length) return;
  [canvas.width, canvas.height] = [load[0].length, load.length];
  const pen = canvas.getContext("2d");
  load.forEach((shares, layer) => shares.forEach((share, expert) => {
    const heat = Math.min(share / HOTTEST, 1);
    pen.fillStyle = `hsl(${50 - 50 * heat} 90% ${98 - 70 * heat}%)`;
    pen.fillRect(expert, layer, 1, 1);
  }));
}

function showScaling({ autoscaler, pools, decisions, offered_qps }, groups) {
  const seen = autoscaler === "off" ? "" : `, and sees ${offered_qps.toFixed(1)} requests a second at all routers`;
  byId("autoscaler").textContent = `The autoscaler is ${autoscaler}${seen}.`;
  const bounds = (pool) => (autoscaler === "off" ? "-" : `${pool.min} to ${pool.max}`);
  const used = Object.entries(pools).filter(([, pool]) => pool.wanted).sort();
  if (groups) used.push(["groups", groups.count]);
  fill("pools", ["pool", "wanted", "bounds", "why"],
    used.map(([role, pool]) => [role, pool.wanted, bounds(pool), pool.reason || "-"]));
  fill("decisions", ["time", "pool", "change", "why"], decisions.slice(-8).reverse().map((own) =>
    [new Date(own.time_s * 1000).toLocaleTimeString(), own.role, `${own.before} to ${own.after}`, own.reason]));
}

function showGroups({ groups, workers }) {
  byId("groups").parentElement.hidden = !groups;
  fill("groups", ["group", "state", "attention workers ready", "expert workers ready", "nodes"],
    (groups?.members ?? []).map(({ number, state }) => {
      const members = workers.filter((own) => own.group === number);
      const ready = (role) => members.filter((own) => own.role === role && own.state === "ready").length;
      return [number, state, ready("attention"), ready("expert"), [...new Set(members.map((own) => own.node))].join(", ")];
    }));
}

function showWorkers({ workers, nodes, groups }) {
  const ifGroups = (cell) => (groups ? [cell] : []);
  fill("workers", ["worker", ...ifGroups("group"), "state", "node", "pid", "device", "kernels", "experts", "KV cache", "GPU memory"],
    workers.map((own) => [
      own.id, ...ifGroups(own.group), own.suspect ? `${own.state}, suspect` : own.state, own.node, own.pid || "-",
      own.device, own.kernels || "-", own.experts || "-", Number(own.kv_cache_bytes) ? size(own.kv_cache_bytes) : "-",
      own.gpu ? percent(own.gpu.memory_used_bytes, own.gpu.memory_total_bytes) : "-",
    ]));
  const hitRate = (tier) => percent(tier.hits, Number(tier.hits) + Number(tier.misses));
  fill("tiers", ["worker", "tier", "holds", "hit rate", "prefetches used"], workers.flatMap(({ id, tiers }) =>
    ["hbm", "dram"].filter((name) => name in tiers).map((name) => [
      id, name.toUpperCase(), size(tiers[name].resident_bytes), "ssd" in tiers ? hitRate(tiers[name]) : "all fit",
      percent(tiers[name].prefetch_hits, tiers[name].prefetches),
    ])));
  fill("nodes", ["node", "cores", "GPUs", "memory", "workers"], nodes.map((node) => [
    node.address, node.cpus, node.gpus, size(node.memory_bytes),
    workers.filter((own) => own.node === node.address).length,
  ]));
}

function troubles({ workers, scaling, controller, experts_without_holder: orphans }) {
  return [
    ...workers.filter((own) => own.suspect).map((own) => `${own.id} is suspect: ${own.suspect}`),
    ...Object.entries(scaling?.pools ?? {}).filter(([, pool]) => pool.without_node)
      .map(([role, pool]) => `No node has room for ${pool.without_node} more ${role} workers.`),
    ...(orphans ? [`${orphans} experts have no holder, and are read from the checkpoint.`] : []),
    ...(controller.silent_s > 5 ? [`The controller has been silent for ${Math.round(controller.silent_s)} s.`] : []),
  ];
}

function show(status) {
  byId("model").textContent = status.model;
  showState(status.ready ? "ready" : status.draining ? "draining" : "not ready");
  showTrouble(troubles(status));
  showRates(status);
  byId("heat").closest("section").hidden = !status.has_experts;
  showLoad(status.expert_load);
  showGroups(status);
  showWorkers(status);
  if (status.scaling) showScaling(status.scaling, status.groups);
}

async function refresh() {
  const main = document.querySelector("main"), key = sessionStorage.getItem("key");
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const reply = await fetch("page.json", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    const body = await reply.json();
    byId("sign-in").hidden = ![401, 403].includes(reply.status);
    main.hidden = !reply.ok;
    main.classList.remove("stale");
    if (reply.ok) show(body);
    else {
      showState("");
      showTrouble(key || reply.status !== 401 ? [body.error.message] : []);
    }
  } catch (error) {
    main.classList.add("stale");
    showState("no answer");
    showTrouble([`The router does not answer: ${error.message}`]);
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?")); // a header takes only ASCII
  byId("key").value = "";
});
byId("heat").addEventListener("mousemove", ({ target, offsetX, offsetY }) => {
  const layer = Math.floor((offsetY / target.clientHeight) * target.height);
  const expert = Math.floor((offsetX / target.clientWidth) * target.width);
  target.title = `layer ${layer}, expert ${expert}: ${load[layer]?.[expert]?.toFixed(2)} times the mean`;
});
refresh();
