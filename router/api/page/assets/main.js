// Fetching the router's status and the new points of its history, and showing them.

const REFRESH_MS = 2000, TIMEOUT_MS = 10000, HISTORY_S = 3600, LATELY_S = 15;
const main = document.querySelector("main");
let latest = null, points = [], cursor = "";
let summed = null; // the last view, which stays good until a point is added or another time span is chosen

function showTrouble(lines) {
  setText("trouble", lines.join("\n"));
  byId("trouble").hidden = !lines.length;
}

function showState(text) {
  setText("state", text);
  byId("state").className = badge(text).className;
  document.title = text && text !== "ready" ? `Moesaic: ${text}` : "Moesaic";
}

function showHeader(now) {
  const names = now.deployments.length ? now.deployments.map((own) => own.name) : [now.model];
  setText("model", [...new Set(names)].join(", "));
  setText("about", `router ${now.http_address} · version ${now.version} · ${clock(now.time_s)}`);
  showState(now.ready ? "ready" : now.draining ? "draining" : "not ready");
  showTrouble(troubles(now));
}

function show() {
  if (main.hidden) return;
  const now = latest, spanS = Number(document.querySelector("#spans :checked").value);
  if (summed?.cursor !== cursor || summed.spanS !== spanS) summed = { cursor, spanS, ...viewOf(points, now.time_s, spanS) };
  const view = { ...summed, losses: now.losses };
  const last = (spanS) => merge(points.filter((point) => point.time_s > now.time_s - spanS));
  showTotals(now, last(60));
  showTraffic(view);
  showDeployments(now, view);
  showLosses(now);
  showRollouts(now);
  showTenants(view);
  showWorkers(now, view, last(LATELY_S));
  showScaling(now);
  showGroups(now);
  showMachines(now);
  showExpertLoad(now);
}

// Returns null if the router does not answer. What it last said then stays on the page, dimmed.
async function fetchData(key) {
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const reply = await fetch(`page.json?${cursor}`, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    return { status: reply.status, ...(await reply.json()) };
  } catch (error) {
    showState("no answer");
    showTrouble([`The router does not answer: ${error.message}`]);
    return null;
  }
}

async function refresh() {
  const key = sessionStorage.getItem("key"), data = await fetchData(key);
  setTimeout(refresh, REFRESH_MS);
  main.classList.toggle("stale", !data?.now);
  if (!data) return;
  const { status, now, history, error } = data, isRefused = [401, 403].includes(status);
  byId("sign-in").hidden = !isRefused;
  main.hidden = byId("spans").hidden = isRefused || !(now ?? latest);
  if (!now) {
    showState("");
    showTrouble(key || status !== 401 ? [error?.message ?? `The router answers with status ${status}.`] : []);
    return;
  }
  latest = now;
  boundsS = now.bounds_s;
  cursor = history.cursor;
  points = [...(history.continues ? points : []), ...history.points].filter((point) => point.time_s > now.time_s - HISTORY_S);
  showHeader(now);
  if (!document.hidden) show();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?")); // a header takes only ASCII
  byId("key").value = "";
});
byId("spans").addEventListener("change", show);
document.addEventListener("visibilitychange", show);
window.addEventListener("resize", show);
refresh();
