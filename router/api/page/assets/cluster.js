// The processes and machines of the cluster, and what is wrong with them.

const HOTTEST = 3, SILENT_S = 5, RECENT_LOSS_S = 300;
let expertLoad = [];

// The parts of the status that have pools and groups. `id` is set only if there are several to tell apart.
const scaled = (now) => (now.deployments.length > 1 ? now.deployments : [{ ...now, id: null }]);

function troubles(now) {
  const ofDeployment = (own) => [
    ...(own.state === "serving" && !own.ready ? ["No worker can produce a token."] : []),
    ...Object.entries(own.scaling?.pools ?? {}).flatMap(([role, pool]) => [
      ...(pool.without_node ? [`No node has room for ${plural(pool.without_node, `more ${role} worker`)}.`] : []),
      ...(pool.last_loss ? [`The ${role} pool is short of workers: ${pool.last_loss}`] : []),
    ]),
    ...(own.experts_without_holder && own.state !== "starting"
      ? [`No worker holds ${plural(own.experts_without_holder, "expert")}, which must be read from the checkpoint.`] : []),
  ].map((line) => (own.id ? `${own.id}: ${line}` : line));
  return [
    ...(now.controller.silent_s > SILENT_S ? [`The controller has been silent for ${Math.round(now.controller.silent_s)} s.`] : []),
    ...Object.entries(now.lost_routers).map(([id, reason]) => `${id} is lost: ${reason}`),
    ...scaled(now).flatMap(ofDeployment),
    ...now.workers.filter((own) => own.suspect).map((own) => `${own.id} is suspect: ${own.suspect}`),
  ];
}

function showLosses({ losses, time_s: nowS }) {
  fill("losses", losses.toReversed(), [
    ["time", (own) => colored(nowS - own.time_s < RECENT_LOSS_S ? "bad" : "", moment(own.time_s))],
    ["process", (own) => own.process],
    ["why", (own) => own.reason, "prose"],
  ], "No worker or router has been lost.");
}

// The workers that had load in the time span and are gone, since what a worker did before its loss matters most.
function formerWorkers({ workers, losses }, { sequences, busy_s }) {
  const present = new Set(workers.map(({ id }) => id)), lost = new Set(losses.map(({ process }) => process));
  return Object.entries({ attention: sequences, expert: busy_s }).flatMap(([role, loads]) =>
    Object.keys(loads ?? {}).filter((id) => !present.has(id))
      .map((id) => ({ id, role: id.match(/^(prefill|encoder)-/)?.[1] ?? role, state: lost.has(id) ? "lost" : "removed", isGone: true })));
}

function showWorkers(now, view, lately) {
  const loads = new Map(Object.entries(now.loads));
  const ofLoad = (cell) => ({ id }) => (loads.has(id) ? cell(loads.get(id)) : null);
  const busy = (id) => (bin) => Math.min(rate(bin, bin.busy_s?.[id]), 1);
  const goesByTime = (role) => ["expert", "encoder"].includes(role);
  const sequences = (id) => (bin) => mean(bin, bin.sequences?.[id]);
  const most = Math.max(1, ...view.bins.map((bin) => mean(bin, Math.max(0, ...Object.values(bin.sequences ?? {})))));
  const holds = (own) => [
    own.experts && plural(own.experts, "expert"), Number(own.kv_cache_bytes) && `${size(own.kv_cache_bytes)} of KV cache`,
  ].filter(Boolean).join(", ");
  fill("workers", [...now.workers, ...formerWorkers(now, view.whole)], [
    ["worker", (own) => element("b", "", own.id)],
    ["deployment", (own) => (now.deployments.length > 1 ? own.deployment : null)],
    ["group", (own) => own.group],
    ["state", (own) => [badge(own.suspect ? `${own.state}, suspect` : own.state), element("small", "faint source", own.activity ?? "")]],
    ["load over time", ({ id, role }) => (goesByTime(role) ? sparkline(view, busy(id), 1, "teal") : sparkline(view, sequences(id), most))],
    ["running", ofLoad((load) => whole(load.running)), "number"],
    ["waiting", ofLoad((load) => colored(load.waiting ? "warn" : "", whole(load.waiting))), "number"],
    ["KV cache", ofLoad((load) => meter(load.kv_cache_usage)), "number"],
    ["busy", ({ id, role, isGone }) => (goesByTime(role) && !isGone ? meter(busy(id)(lately) || 0, "teal") : null), "number"],
    ["GPU busy", ({ gpu }) => (gpu?.utilization === undefined ? null : meter(gpu.utilization)), "number"],
    ["GPU memory", ({ gpu }) => gpu && meter(gpu.memory_used_bytes / gpu.memory_total_bytes), "number"],
    ["holds", holds],
    ["runs on", (own) => [own.device, own.kernels, own.numa && `NUMA ${own.numa}`].filter(Boolean).join(", ")],
    ["node", (own) => own.node],
    ["pid", (own) => own.pid || "", "number"],
  ]);
}

function showScaling(now) {
  const pools = scaled(now).filter((own) => own.scaling).flatMap(({ id, scaling, groups }) => {
    const used = Object.entries(scaling.pools).filter(([, pool]) => pool.wanted).sort();
    return [...used, ...(groups?.count ? [["groups", groups.count]] : [])].map(([role, pool]) => ({ id, role, pool, scaling }));
  });
  const ifScaling = (cell) => (row) => (row.scaling.autoscaler === "off" ? null : cell(row));
  fill("pools", pools, [
    ["deployment", ({ id }) => id],
    ["pool", ({ role }) => role],
    ["wanted", ({ pool }) => pool.wanted, "number"],
    ["lost", ({ role, pool }) => (role === "groups" ? null : pool.lost), "number"],
    ["autoscaler", ({ scaling }) => scaling.autoscaler],
    ["bounds", ifScaling(({ pool }) => `${pool.min} to ${pool.max}`)],
    ["requests/s at all routers", ifScaling(({ scaling }) => amount(scaling.offered_qps)), "number"],
    ["why", ({ pool }) => pool.reason || "–", "prose"],
  ]);
  const decisions = scaled(now).flatMap(({ id, scaling }) => (scaling?.decisions ?? []).map((own) => ({ ...own, id })));
  fill("decisions", decisions.sort((a, b) => b.time_s - a.time_s), [
    ["time", (own) => moment(own.time_s)],
    ["deployment", (own) => own.id],
    ["pool", (own) => own.role],
    ["change", (own) => `${own.before} to ${own.after}`],
    ["why", (own) => own.reason, "prose"],
  ]);
}

function showGroups(now) {
  const rows = scaled(now).flatMap(({ id, groups }) => (groups?.members ?? []).map((group) => ({
    ...group, id, members: now.workers.filter((own) => own.group === group.number && (!id || own.deployment === id)),
  })));
  const ready = (role) => ({ members }) => members.filter((own) => own.role === role && own.state === "ready").length;
  fill("groups", rows, [
    ["deployment", ({ id }) => id],
    ["group", ({ number }) => number],
    ["state", ({ state }) => badge(state)],
    ["attention workers ready", ready("attention"), "number"],
    ["expert workers ready", ready("expert"), "number"],
    ["nodes", ({ members }) => [...new Set(members.map((own) => own.node))].join(", "), "prose"],
  ]);
}

function showMachines({ workers, routers, nodes }) {
  const tiers = workers.flatMap(({ id, tiers }) =>
    ["hbm", "dram"].filter((name) => name in tiers).map((name) => ({ ...tiers[name], id, name, allFit: !("ssd" in tiers) })));
  fill("tiers", tiers, [
    ["worker", ({ id }) => id],
    ["tier", ({ name }) => name.toUpperCase()],
    ["holds", (tier) => size(tier.resident_bytes), "number"],
    ["hit rate", (tier) => (tier.allFit ? "all fit" : percent(tier.hits / (Number(tier.hits) + Number(tier.misses)))), "number"],
    ["prefetches used", (tier) => percent(tier.prefetch_hits / tier.prefetches), "number"],
  ]);
  fill("routers", routers, [
    ["router", ({ id }) => id],
    ["HTTP", (own) => own.http_address],
    ["gRPC", (own) => own.grpc_address],
    ["node", (own) => own.node],
    ["pid", (own) => own.pid, "number"],
  ]);
  fill("nodes", nodes, [
    ["node", (node) => node.address],
    ["cores", (node) => node.cpus, "number"],
    ["GPUs", (node) => node.gpus, "number"],
    ["memory", (node) => size(node.memory_bytes), "number"],
    ["workers", (node) => workers.filter((own) => own.node === node.address).length, "number"],
  ]);
}

function showExpertLoad({ expert_load: layers, has_experts: hasExperts }) {
  const canvas = byId("heat");
  expertLoad = layers.map((rows) => {
    const usual = sum(rows) / rows.length || 1;
    return rows.map((count) => count / usual);
  });
  canvas.closest("section").hidden = !hasExperts;
  canvas.hidden = !layers.length;
  setText("heat-note", layers.length
    ? `Layers run down and experts across. The strongest color is ${HOTTEST} times the layer's mean or more.`
    : "No rows have been counted yet.");
  if (!layers.length) return;
  canvas.width = layers[0].length;
  canvas.height = layers.length;
  const pen = canvas.getContext("2d");
  expertLoad.forEach((shares, layer) => shares.forEach((share, expert) => {
    const heat = Math.min(share / HOTTEST, 1);
    pen.fillStyle = `hsl(${40 - 35 * heat} 90% 52% / ${heat})`; // transparent, so it suits both color schemes
    pen.fillRect(expert, layer, 1, 1);
  }));
}

byId("heat").addEventListener("mousemove", ({ target, offsetX, offsetY }) => {
  const layer = Math.floor((offsetY / target.clientHeight) * target.height);
  const expert = Math.floor((offsetX / target.clientWidth) * target.width);
  target.title = `layer ${layer}, expert ${expert}: ${expertLoad[layer]?.[expert]?.toFixed(2)} times the mean`;
});
