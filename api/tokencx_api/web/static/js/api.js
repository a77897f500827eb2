// Every request goes through here: it carries the key, outlasts an outage, and fails in plain words.

import { pause } from "./dom.js";

const KEY = "tokencx-key";
const UNREACHABLE = "The server cannot be reached. Check that tokencx is running.";
// This one stays on the page after the server is back, so it speaks of the past.
const UNANSWERED = "That request got no answer from the server. Try it again.";
const GATEWAY = [502, 503, 504]; // what a proxy says for a server that is away
// In place of advice that is meant for programs.
const WORDS = {
  unknown_job: "That job does not exist. It may have expired.",
  damaged_image: "This photo is damaged or cut short, so it cannot be read. Try another copy.",
};

// Its events: `trouble`, whose detail is null once it is over, a key that is `refused`, and a
// change of the `models` that are ready.
export const server = new EventTarget();
const troubles = new Map(); // of the requests that wait for the server

let key = sessionStorage.getItem(KEY);

export function setKey(given) {
  key = given;
  sessionStorage.setItem(KEY, given);
}

/** Requests that start before the page has gone still carry it. */
export function forgetKey() {
  sessionStorage.removeItem(KEY);
  location.reload();
}

/** Paths start at the page, which a proxy may serve under a prefix. The server's may hold it. */
export function address(path, query = {}) {
  const base = new URL(".", document.baseURI);
  const url = new URL(path.startsWith(base.pathname) ? path : path.replace(/^\//, ""), base);
  for (const [name, value] of Object.entries(query)) {
    for (const each of [value].flat()) if ((each ?? "") !== "") url.searchParams.append(name, each);
  }
  return url;
}

export function photoForm(files) {
  const body = new FormData();
  for (const file of files) body.append("image", file);
  return body;
}

const problem = (message, code) => Object.assign(new Error(message), { code });

async function attempt(url, options, read) {
  let response;
  try {
    response = await fetch(url, options);
    if (response.ok) return await read(response);
  } catch {
    options.signal?.throwIfAborted();
    throw problem(UNREACHABLE, "unreachable");
  }
  const { code, detail } = await response.json().catch(() => ({}));
  if (!code && GATEWAY.includes(response.status)) throw problem(UNREACHABLE, "unreachable");
  if (code === "unauthorized") server.dispatchEvent(new Event("refused"));
  const bare = `The server answered with status ${response.status}. Try again.`;
  throw problem(WORDS[code] ?? detail ?? bare, code);
}

function tell(asker, trouble) {
  if (trouble) troubles.set(asker, trouble);
  else if (!troubles.delete(asker)) return;
  server.dispatchEvent(new CustomEvent("trouble", { detail: [...troubles.values()][0] ?? null }));
}

const isAlive = () =>
  fetch(address("healthz")).then(
    ({ ok }) => ok,
    () => false,
  );

/**
 * `read` takes the response apart. A request that changes nothing is repeated until the server
 * answers: a GET, the upload of one `file`, or any that `isSafe`.
 */
export async function request(path, { query, json, file, isSafe, ...given } = {}, read) {
  const headers = { "X-Requested-With": "tokencx" }; // or a 401 opens the browser's password box
  if (key)
    headers.Authorization = `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`:${key}`)))}`;
  if (json) headers["Content-Type"] = "application/json";
  const body = json ? JSON.stringify(json) : file ? photoForm([file]) : given.body;
  const options = { method: body ? "POST" : "GET", ...given, headers, body };
  const mayRepeat = options.method === "GET" || Boolean(file) || isSafe;
  let cutOff = 0;
  try {
    for (let tries = 1; ; tries++) {
      try {
        return await attempt(address(path, query), options, read);
      } catch (error) {
        if (!mayRepeat && error.code === "unreachable") throw problem(UNANSWERED, error.code);
        if (!mayRepeat || !["unreachable", "not_ready"].includes(error.code)) throw error;
        // With a server that is alive, the fault lies with this upload, and will not pass.
        if (body && error.code === "unreachable" && (await isAlive()) && ++cutOff === 2) {
          const what = file?.name ?? "The request";
          throw new Error(`${what} was cut off. It may have changed, or be too large.`);
        }
        tell(options, error.message);
        await pause(Math.min(tries / 2, 3));
      }
    }
  } finally {
    tell(options, null);
  }
}

export const json = (path, options) => request(path, options, (response) => response.json());
export const blob = (path, options) => request(path, options, (response) => response.blob());

export async function lines(path, options) {
  const text = await request(path, options, (response) => response.text());
  return text
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
}
