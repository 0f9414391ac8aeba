"use strict";

document.addEventListener("submit", event => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) {
    event.preventDefault();
  } else if (event.submitter) {
    event.submitter.disabled = true;
    if (event.target.method === "get") event.submitter.after(document.createElement("progress"));
  }
});

// Going back can restore a page as it was left, with its banner and its disabled button.
addEventListener("pageshow", event => { if (event.persisted) location.reload(); });

const interval = 2000, shortestSpan = 20_000, longestSpan = 15 * 60_000;
const storageKey = "millbus " + location.pathname;

const whole = n => Math.round(n).toLocaleString("en");
const seconds = s => s >= 7200 ? whole(s / 3600) + " h" : s >= 120 ? whole(s / 60) + " min" : s >= 10 || s === 0 ? whole(s) + " s" : s.toFixed(1) + " s";
const sum = values => values.reduce((a, b) => a + b, 0);

// A value that could not be read is a gap, never a zero.
function combine(values, merge) {
  const known = values.filter(value => value != null);
  return known.length ? merge(known) : null;
}

const charts = {
  backlog: { format: whole, read: services => combine(services.map(s => s.outbox?.pending), sum) },
  lag: { format: seconds, read: services => combine(services.map(s => s.outbox?.oldest_age_seconds), ages => Math.max(...ages)) },
  dead: { format: whole, read: services => combine(services.flatMap(s => s.listeners.map(l => l.dead_letters)), sum) },
};

function draw(name, samples) {
  const { format } = charts[name], figure = document.getElementById(name), canvas = figure.querySelector("canvas");
  const last = samples.at(-1), width = canvas.clientWidth, height = canvas.clientHeight, style = getComputedStyle(canvas);
  figure.querySelector("output").textContent = last[name] == null ? "–" : format(last[name]);
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);

  const peak = Math.max(1, ...samples.map(sample => sample[name] ?? 0)), magnitude = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / magnitude) * magnitude, span = Math.max(last.at - samples[0].at, shortestSpan);
  const x = at => (width - 4) * (1 - (last.at - at) / span), y = value => 18 + (height - 38) * (1 - value / top);
  pen.fillStyle = style.borderColor;
  for (const share of [0, .5, 1]) pen.fillRect(0, y(top * share), width, 1);
  pen.font = "11px system-ui, sans-serif";
  pen.fillStyle = style.caretColor;
  pen.fillText(format(top), 0, 12);
  pen.fillText(seconds(span / 1000) + " ago", 0, height - 3);
  pen.textAlign = "right";
  pen.fillText("now", width, height - 3);

  const stretches = [[]];
  for (const sample of samples) {
    if (sample[name] == null || sample.at - stretches.at(-1).at(-1)?.at > 90_000) stretches.push([]);
    if (sample[name] != null) stretches.at(-1).push(sample);
  }
  Object.assign(pen, { fillStyle: style.color, strokeStyle: style.color, lineWidth: 2, lineJoin: "round" });
  for (const stretch of stretches.filter(stretch => stretch.length)) {
    const line = new Path2D(), end = stretch.at(-1);
    for (const sample of stretch) line.lineTo(x(sample.at), y(sample[name]));
    pen.globalAlpha = 1;
    pen.stroke(line);
    pen.beginPath();
    pen.arc(x(end.at), y(end[name]), 3, 0, 2 * Math.PI);
    pen.fill();
    line.lineTo(x(end.at), y(0));
    line.lineTo(x(stretch[0].at), y(0));
    pen.globalAlpha = .14;
    pen.fill(line);
  }
}

class LoginError extends Error {}

async function fetchPage(address, signal) {
  const response = await fetch(address, { signal, redirect: "manual" });
  if (response.type === "opaqueredirect" || response.status === 401 || response.status === 403) {
    throw new LoginError("Your login has expired: reload the page");
  }
  return response;
}

async function fetchElement(address, id, signal) {
  const page = await (await fetchPage(address, signal)).text();
  return new DOMParser().parseFromString(page, "text/html").getElementById(id).innerHTML;
}

// The server's templates have escaped html.
function replaceKeepingFocus(container, html) {
  const getTarget = element => element.getAttribute("href") ?? element.form?.getAttribute("action");
  const findControls = target => [...container.querySelectorAll("a, button")].filter(element => getTarget(element) === target);
  const target = getTarget(document.activeElement), index = findControls(target).indexOf(document.activeElement);
  container.innerHTML = html;
  findControls(target)[index]?.focus({ preventScroll: true });
}

async function readAllLetters(link) {
  const status = document.createElement("span");
  status.append("Reading the rest ", document.createElement("progress"));
  link.replaceWith(status);
  try {
    replaceKeepingFocus(document.getElementById("results"), await fetchElement(link.href, "results"));
  } catch {
    status.replaceWith(link); // which shows the cause
  }
}

// update fetches and redraws.
async function keepUpdating(update) {
  const live = document.getElementById("live");
  try {
    await update(AbortSignal.timeout(10_000));
    live.textContent = "Updated " + new Date().toLocaleTimeString();
    live.classList.remove("lost");
  } catch (error) {
    live.textContent = error instanceof LoginError ? error.message : "No answer: these statistics are stale";
    live.classList.add("lost");
  }
  setTimeout(keepUpdating, interval, update);
}

let shownHTML;

async function updateOverview(signal) {
  const sample = { at: Date.now() };
  try {
    const { services, html } = await (await fetchPage("?page=figures", signal)).json();
    for (const name in charts) sample[name] = charts[name].read(services);
    if (html !== shownHTML) replaceKeepingFocus(document.getElementById("status"), shownHTML = html);
  } finally {
    const samples = [...JSON.parse(sessionStorage.getItem(storageKey) ?? "[]"), sample].filter(s => sample.at - s.at <= longestSpan);
    sessionStorage.setItem(storageKey, JSON.stringify(samples));
    for (const name in charts) draw(name, samples);
  }
}

async function updateTopology(signal) {
  const html = await fetchElement(location.href, "topology", signal), container = document.getElementById("topology");
  if (html === shownHTML) return;
  const scrollLeft = container.firstElementChild.scrollLeft;
  replaceKeepingFocus(container, shownHTML = html);
  container.firstElementChild.scrollLeft = scrollLeft;
}

if (document.getElementById("status")) keepUpdating(updateOverview);
if (document.getElementById("topology")) keepUpdating(updateTopology);
if (document.getElementById("read-all")) readAllLetters(document.getElementById("read-all"));
