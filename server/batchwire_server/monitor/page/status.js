// Asking the server for its status every second, and saying so when that fails.
import { drawChart, roundTop } from "./chart.js";
import { byId, bytes, count, duration, fillTable, percent, plural, setText } from "./elements.js";
import { findingOf, nameOf, showJobs } from "./jobs.js";

const FED_BELOW = 0.05, PATIENCE_MS = 3000;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const number = (text) => [text, "number"];
const total = (states, names) => names.reduce((sum, name) => sum + (states[name] ?? 0), 0);
let answeredAt = null;

function showHeadline(state, title, detail) {
  const headline = byId("headline");
  const isNews = headline.dataset.state !== state;
  headline.dataset.state = state;
  setText(headline.children[0], title, isNews);
  setText(headline.children[1], detail, isNews);
  document.title = `${title} · batchwire`;
}

function headlineOf({ problem, states, jobs, problems, serving }) {
  const [unfed, fed, unknown, idle] = [["failing", "waiting"], ["fed"], ["unknown"], ["idle"]].map((names) => total(states, names));
  const all = unfed + fed + unknown + idle, unserved = Object.keys(problems).length, [worst] = jobs;
  const note = unserved ? `${plural(unserved, "dataset is", "datasets are")} not served; see below.` : "";
  if (problem) return ["failing", "No batch can be made", `The cause: ${problem}.`];
  if (!serving.processes.length) return ["failing", "No trainer can connect", "The serving processes cannot start; the server's log says why."];
  if (unfed) {
    const share = worst.waiting === null ? "" : ` waits ${percent(worst.waiting)} of its time`;
    return [worst.state, `${count(unfed)} of ${plural(all, "job")} ${unfed === 1 ? "is" : "are"} not fed`, `${nameOf(worst)}${share}. ${findingOf(worst)}`];
  }
  if (!all) return ["idle", "No trainer is connected", note];
  if (fed === all) return ["fed", all === 1 ? "The job is fed" : all === 2 ? "Both jobs are fed" : `All ${count(all)} jobs are fed`, note];
  const others = [unknown && `${count(unknown)} not yet known`, idle && `${count(idle)} idle`].filter(Boolean).join(", ");
  return [unknown || !fed ? "unknown" : "fed", `${count(fed)} of ${plural(all, "job")} fed; ${others}`, note];
}

function showHowToConnect({ address, isSecure, datasets, jobs }) {
  const isAnyHost = ["0.0.0.0", "::"].includes(address.host);
  const host = isAnyHost ? location.hostname : address.host.includes(":") ? `[${address.host}]` : address.host;
  const place = address.port === null ? `unix:${address.host}` : `${host}:${address.port}`;
  const url = isSecure ? `batchwire://TOKEN@${place}?pin=…` : place;
  const [, dataset, split] = /^(.*)\/(.*)$/s.exec((datasets.find((each) => each.name.endsWith("/train")) ?? datasets[0])?.name ?? "DATASET/train");
  const names = [url, dataset, split].map((text) => JSON.stringify(text)).join(", ");
  byId("connect").hidden = jobs.some((job) => job.trainers);
  byId("find-url").hidden = !isSecure;
  setText(byId("connect").querySelector("pre"), `import batchwire\n\nloader = batchwire.Loader(${names}, batch_size=1, shuffle=True)\nprint(next(iter(loader)))`);
}

function showFigures({ history, workers, serving, cache, memory, ...status }) {
  const recent = history.slice(-3);
  const mean = (column) => recent.reduce((sum, each) => sum + each[column], 0) / (recent.length || 1);
  const restarts = workers.restarts + serving.restarts, jobs = Object.values(status.states).reduce((a, b) => a + b, 0);
  const texts = {
    about: `version ${status.version} · up ${duration(status.uptime)}`,
    samples: count(mean(0)),
    bytes: `${bytes(mean(1))} a second`,
    workers: count(workers.size),
    serving: `${plural(serving.size, "serving process", "serving processes")}, ${plural(restarts, "restart")}`,
    cache: cache.budget ? bytes(cache.bytes) : "off",
    hits: (cache.budget ? `of ${bytes(cache.budget)} · ${percent(cache.hits)} hits` : "") + (cache.disk ? ` · ${bytes(cache.disk)} on disk` : ""),
    buffers: bytes(memory.buffers),
    budget: `of ${bytes(memory.budget)}`,
    "more-jobs": jobs > status.jobs.length ? `the ${status.jobs.length} least fed of ${count(jobs)}` : "",
    "bad-count": status.hasMoreBadSamples ? `the first ${count(status.badSamples.length)}; batchwire-server check lists all` : `${count(status.badSamples.length)} met so far`,
  };
  for (const [id, text] of Object.entries(texts)) setText(byId(id), text);
  const [rates, waits] = [0, 2].map((column) => history.map((each) => each[column]));
  drawChart(byId("rates"), rates, roundTop(Math.max(...rates, 0)), (value) => short.format(value));
  drawChart(byId("waits"), waits, Math.max(...waits, 0) > 0.2 ? 1 : 0.2, percent, FED_BELOW);
}

function showTables({ usage, datasets, problems, serving, badSamples }) {
  const who = (each) => (each.token ? `${each.token} (share ${each.share ?? "–"}): ${each.dataset}` : each.dataset);
  fillTable(byId("usage"), usage.map((each) => [JSON.stringify([each.token, each.dataset]), who(each), ...[each.cores.toFixed(1), duration(each.cpu), short.format(each.samples), bytes(each.bytes)].map(number)]), "Nothing has been used yet.");
  fillTable(byId("datasets"), [
    ...datasets.map((each) => [`served ${each.name}`, each.name, [each.format, "faint"], number(count(each.samples)), number(each.classes ? count(each.classes) : "–")]),
    ...Object.entries(problems).map(([name, why]) => [`unserved ${name}`, name, [why, "warning", 3]]),
  ], "None.");
  fillTable(byId("processes"), serving.processes.map((each) => [each.number, String(each.number), number(count(each.streams)), number(percent(each.busy))]), "None is listening.");
  fillTable(byId("bad"), badSamples.map((cause) => [cause, [cause, "warning"]]), "None.");
}

// Gives the status, or why there is none.
async function ask() {
  try {
    const response = await fetch("status.json", { headers: { "X-Status-Page": "1" }, signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.ok) return await response.json();
    if (response.status === 401) return "The token is no longer accepted: it has been revoked. Reload the page to give another.";
    return `The server refuses: ${await response.text()}`;
  } catch (error) {
    if (error.name === "TimeoutError") return "The server does not answer in time: it is frozen or overloaded, or the network is down.";
    return "The server cannot be reached: it has stopped, or the network is down.";
  }
}

async function refresh() {
  const status = await ask();
  setTimeout(refresh, 1000);
  if (typeof status === "string") {
    showHeadline("stale", answeredAt ? `Stale: these figures are from ${answeredAt.toLocaleTimeString()}` : "No figures", status);
    return;
  }
  answeredAt = new Date();
  showHeadline(...headlineOf(status));
  for (const show of [showFigures, showHowToConnect, showTables]) show(status);
  showJobs(status.jobs);
}

refresh();
