// Keeps a page up to date. It asks the server every `data-every` seconds.
//
// A page with `data-live` has the regions that have changed replaced. Any other page may have
// buttons that decide a call, and those must not move as someone is about to press them. Such a
// page only says that it is out of date, when `data-check` gives another `data-version`.
"use strict";

const main = document.querySelector("main");
const news = document.querySelector("#news");
const shown = new Map([...main.querySelectorAll("[data-region]")].map((it) => [it.id, it.innerHTML]));

function source() {
  return main.dataset.source ?? location.pathname + location.search;
}

function tell(text, offersReload) {
  if (news.dataset.text === text) return;
  news.dataset.text = text;
  news.replaceChildren(text);
  if (offersReload) {
    const link = Object.assign(document.createElement("a"), { href: source(), text: "Reload" });
    link.addEventListener("click", () => main.dataset.source || location.reload());
    news.append(" ", link);
  }
}

function replaceRegions(fresh) {
  const focused = document.activeElement?.id;
  const open = [...main.querySelectorAll("details[id][open]")].map((it) => it.id);
  for (const region of fresh.querySelectorAll("[data-region]")) {
    if (shown.get(region.id) === region.innerHTML) continue;
    shown.set(region.id, region.innerHTML);
    document.getElementById(region.id).replaceWith(region);
  }
  for (const id of open) document.getElementById(id)?.setAttribute("open", "");
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  for (const name of ["every", "live", "version"]) {
    if (name in fresh.dataset) main.dataset[name] = fresh.dataset[name];
    else delete main.dataset[name];
  }
}

async function refresh() {
  const response = await fetch("live" in main.dataset ? source() : main.dataset.check, { signal: AbortSignal.timeout(30000) });
  if (response.status === 401) return tell("You have been signed out.", true);
  if (response.status >= 500) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  if (response.ok && "live" in main.dataset) replaceRegions(fresh);
  const isStale = fresh.dataset.version !== main.dataset.version;
  tell(isStale ? "This page is out of date." : "", isStale);
}

async function follow() {
  while (main.dataset.every) {
    await new Promise((wake) => setTimeout(wake, 1000 * main.dataset.every));
    if (!document.hidden) await refresh().catch(() => tell("The server does not answer. Trying again…"));
  }
}

follow();
