"use strict";

const MOST_SHOWN = 20000;
const MOST_SAMPLE_ELEMENTS = 1000000;
const byId = (id) => document.getElementById(id);
let sessions = [];

// Children are nodes or text, so nothing from a model is ever read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function tableRow(heading, ...cells) {
  return element("tr", {}, element("th", {}, heading), ...cells.map((cell) => element("td", {}, cell)));
}

function call(method, path, body) {
  const key = byId("key").value;
  return fetch(path, { method, body, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

// The reply stays text: parsing it would round 64-bit integers.
async function send(button, view, method, path, body) {
  const [status, output] = view.children;
  const started = performance.now();
  button.disabled = true;
  try {
    const reply = await call(method, path, body);
    const text = await reply.text();
    status.className = reply.ok ? "good" : "bad";
    status.textContent = `${reply.status} ${reply.statusText}, ${(performance.now() - started).toFixed(0)} ms`;
    output.textContent = text.slice(0, MOST_SHOWN) + (text.length > MOST_SHOWN ? ` … (${text.length} characters)` : "");
  } catch (error) {
    status.className = "bad";
    status.textContent = "No reply";
    output.textContent = error.message;
  }
  button.disabled = false;
}

// A value of a type such as "float32[-1,3]", with 1 for each free size.
function sample(type) {
  const tensor = /^(\w+)\[(.*)\]$/.exec(type);
  if (!tensor) return type.startsWith("seq") ? [] : type.startsWith("map") ? {} : null;
  const sizes = tensor[2] ? tensor[2].split(",").map(Math.abs) : [];
  if (sizes.reduce((a, b) => a * (b || 1), 1) > MOST_SAMPLE_ELEMENTS) return [];
  const leaf = { boolean: false, string: "text" }[tensor[1]] ?? (tensor[1].includes("int") ? 0 : 1);
  return sizes.reduceRight((inner, size) => Array(size).fill(inner), leaf);
}

const sessionPath = ({ model, version }) => `/api/sessions/${model}/${encodeURIComponent(version)}`;

function showModel() {
  const session = sessions[byId("model").selectedIndex];
  byId("runner").hidden = !session;
  if (!session) return;
  const rows = (kind, types) => Object.entries(types).map(([name, type]) => tableRow(kind, name, type));
  byId("signature").replaceChildren(...rows("input", session.inputs), ...rows("output", session.outputs));
  byId("request-line").textContent = `POST ${sessionPath(session)}`;
  const inputs = Object.entries(session.inputs).map(
    ([name, type]) => `\n  ${JSON.stringify(name)}: ${JSON.stringify(sample(type))}`,
  );
  byId("request").value = `{${inputs.join(",")}\n}`;
}

async function listModels() {
  const chosen = byId("model").value;
  try {
    const reply = await call("GET", "/api/sessions");
    const body = await reply.json();
    if (!reply.ok) throw new Error(body.error);
    sessions = body;
    byId("notice").textContent = sessions.length ? "" : "No model is loaded. Create a session below.";
  } catch (error) {
    sessions = [];
    byId("notice").textContent = error.message;
  }
  const names = sessions.map(({ model, version }) => `${model}:${version}`);
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  byId("model").hidden = !names.length;
  if (byId("model").value !== chosen || !names.length) showModel();
}

function operationView(path, method, operation) {
  const fields = [...path.matchAll(/{(\w+)}/g)].map(([, name]) =>
    element("input", { name, placeholder: name, ariaLabel: name }),
  );
  const example = operation.requestBody?.content["application/json"].example;
  const body = example && element("textarea", { rows: 4, ariaLabel: "Body", value: JSON.stringify(example) });
  const view = element("div", { className: "reply", hidden: true }, element("p"), element("pre"));
  const button = element("button", {}, "Send");
  button.onclick = async () => {
    const target = fields.reduce((text, { name, value }) => text.replace(`{${name}}`, encodeURIComponent(value)), path);
    await send(button, view, method.toUpperCase(), target, body?.value);
    view.hidden = false;
    await listModels();
  };
  const statuses = Object.entries(operation.responses).map(([code, reply]) => tableRow(code, reply.description));
  return element("details", {},
    element("summary", {},
      element("b", { className: method }, method.toUpperCase()),
      element("code", {}, path),
      element("span", { className: "muted" }, operation.summary)),
    element("div", {},
      element("p", {}, operation.description ?? ""),
      element("table", {}, ...statuses),
      element("div", { className: "row" }, ...fields),
      body ?? "", button, view));
}

async function listOperations() {
  const { tags, paths } = await (await fetch("openapi.json")).json();
  for (const { name } of tags) {
    const views = Object.entries(paths).flatMap(([path, methods]) =>
      Object.entries(methods)
        .filter(([, operation]) => operation.tags?.includes(name))
        .map(([method, operation]) => operationView(path, method, operation)));
    byId("operations").append(element("section", {}, element("h2", {}, name), ...views));
  }
}

byId("model").onchange = showModel;
byId("refresh").onclick = byId("key").onchange = listModels;
byId("run").onclick = () =>
  send(byId("run"), byId("result"), "POST", sessionPath(sessions[byId("model").selectedIndex]), byId("request").value);
listModels();
listOperations();
