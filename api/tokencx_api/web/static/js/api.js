// Every request goes through here, so that each carries the key and fails in plain words.

const KEY = "tokencx-key";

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

/** Paths start at the page, which a proxy may serve under a prefix. */
export function address(path, query = {}) {
  const url = new URL(path.replace(/^\//, ""), document.baseURI);
  for (const [name, value] of Object.entries(query)) {
    for (const each of [value].flat()) if ((each ?? "") !== "") url.searchParams.append(name, each);
  }
  return url;
}

export async function request(path, { query, json, file, ...options } = {}) {
  const headers = {};
  if (key)
    headers.Authorization = `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`:${key}`)))}`;
  if (json || file)
    headers["Content-Type"] = json ? "application/json" : "application/octet-stream";
  const body = json ? JSON.stringify(json) : (file ?? options.body);
  let response;
  try {
    response = await fetch(address(path, query), {
      method: body ? "POST" : "GET",
      ...options,
      headers,
      body,
    });
  } catch {
    throw new Error("The server cannot be reached. Check that tokencx is running, and try again.");
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(
    problem.detail ?? `The server answered with status ${response.status}. Try again.`,
  );
}

export const json = async (...given) => (await request(...given)).json();
export const blob = async (...given) => (await request(...given)).blob();

export async function lines(...given) {
  const text = await (await request(...given)).text();
  return text
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
}
