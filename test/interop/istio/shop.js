'use strict';

// The rig with the application in its pods: it moves from phase to phase, and puts each request to
// the pod with a sidecar and to the pod without one.

const crypto = require('node:crypto');
const fs = require('node:fs');
const path = require('node:path');
const { differences, normalize, unmet } = require('./compare');
const { Rig, toObjects, until } = require('./rig');
const { request: post } = require('./rig/kubernetes');

const APP = path.join(__dirname, 'app');
const PODS = ['legacy', 'cart-v1', 'cart-v2', 'web-sidecar', 'web-mesh'];
const MESH = toObjects(fs.readFileSync(path.join(__dirname, 'rig/mesh.yaml'), 'utf8'));
const BUSY =
  /(listeners_warming|listeners_draining|filter_chains_draining|warming_clusters): [1-9]/;

const keyOf = ({ kind, metadata }) => `${kind} ${metadata.namespace ?? 'shop'}/${metadata.name}`;
const BASE = new Map(MESH.map(object => [keyOf(object), object]));

/** The annotation `rig/app` is `auto`, `plain` or `none`. */
function appModeOf(pod) {
  const { labels = {}, annotations = {} } = pod.object.metadata;
  if (annotations['rig/app']) return annotations['rig/app'];
  if (annotations['inject.istio.io/templates']) return 'none';
  return !pod.hasAgent && labels['security.istio.io/tlsMode'] === 'istio' ? 'auto' : 'plain';
}

/** Fails with a line for each fault. A stack would only point here. */
function assertNone(t, faults, title) {
  t.ok(faults.length === 0, title, { diagnostic: false });
  for (const fault of faults) t.comment(`  ${fault}`);
}

class Shop {
  /** How many requests were put to both pods, and how many showed each allowed difference. */
  compared = 0;
  allowed = new Map();
  #nacksRead;
  #logsRead = new Map();

  constructor(rig) {
    this.rig = rig;
    this.#nacksRead = rig.nacks().length;
  }

  /** Joins the rig that is up in RIG_DIR, or starts one that ends with the test. */
  static async open(t) {
    const folder = process.env.RIG_DIR;
    const isUp = folder && new Rig(folder).isUp;
    const rig = isUp ? new Rig(folder) : await Rig.up({ folder });
    if (!isUp) t.teardown(() => rig.down());
    await rig.startIstiod();
    const shop = new Shop(rig);
    await rig.startPods(...PODS);
    // An application that was left running may be of an older build.
    await Promise.all(rig.pods.map(pod => pod.stop()));
    return shop;
  }

  /** Leaves the cluster with mesh.yaml and a phase's own objects, and every proxy up to date. */
  async enter({ objects, names, meshConfig }) {
    const { rig } = this;
    const given = toObjects(typeof objects === 'function' ? await objects(this) : objects);
    await rig.setMeshConfig(meshConfig);
    await this.replace(given);
    await rig.startPods(
      ...given.filter(each => each.kind === 'Pod').map(each => each.metadata.name),
    );
    rig.setNames(names);
    const idle = rig.pods.filter(pod => !pod.pid('app') && appModeOf(pod) !== 'none');
    await Promise.all(idle.map(pod => this.startApp(pod.name)));
    await this.settle();
  }

  /** Puts these objects in the place of the phase's present ones, and does not wait. */
  async replace(objects) {
    const file = path.join(this.rig.folder, 'state/applied.json');
    const old = fs.existsSync(file) ? JSON.parse(fs.readFileSync(file, 'utf8')) : [];
    const wanted = toObjects(objects);
    const [had, has] = [old, wanted].map(list => new Set(list.map(each => JSON.stringify(each))));
    const keys = new Set(wanted.map(keyOf));
    fs.writeFileSync(file, JSON.stringify([...old, ...wanted]));
    for (const object of old.filter(each => !has.has(JSON.stringify(each))).reverse()) {
      const key = keyOf(object);
      // A Pod cannot be changed, and with no controller for it a Namespace never finishes ending.
      if (object.kind === 'Namespace' || (keys.has(key) && object.kind !== 'Pod')) continue;
      await (BASE.has(key) ? this.rig.apply(BASE.get(key)) : this.rig.delete(object));
    }
    const isRunning = each => each.kind === 'Pod' && this.rig.pod(each.metadata.name).pid('pause');
    await this.rig.apply(wanted.filter(each => !had.has(JSON.stringify(each)) || !isRunning(each)));
    fs.writeFileSync(file, JSON.stringify(wanted));
  }

  /** Waits for every ACK, and until no Envoy is warming or draining. */
  async settle() {
    const { pods } = this.rig;
    const isClient = pod => pod.hasEnvoy || (pod.pid('app') && appModeOf(pod) === 'auto');
    await this.rig.settle(pods.filter(isClient).map(pod => pod.name));
    for (const pod of pods.filter(each => each.hasEnvoy)) {
      await until(`the Envoy of ${pod.name} to be steady`, async () => {
        const stats = await this.envoy(pod.name, '/stats?filter=_manager|server.state');
        return stats.includes('server.state: 0') && !BUSY.test(stats);
      });
    }
  }

  /** Reads a page of a pod's Envoy's admin port, such as `/config_dump`. */
  async envoy(name, page) {
    const url = `http://127.0.0.1:15000${page}`;
    if (this.rig.pod(name).pid('app')) return (await this.call({ from: name, url })).body;
    const print = 'fetch(process.argv[1]).then(answer => answer.text()).then(console.log)';
    return this.rig.pod(name).exec([process.execPath, '-e', print, url]);
  }

  /** Starts a pod's application. Unless it `listens`, this waits only until it can be told to call. */
  async startApp(name, { env, listens = true } = {}) {
    const pod = this.rig.pod(name);
    const socketPath = `${pod.folder}/control.sock`;
    fs.rmSync(socketPath, { force: true });
    const { GRPC_XDS_BOOTSTRAP: bootstrap } = pod.asApplication([]).env;
    // The kubelet would restart the application until the agent had written this.
    if (bootstrap)
      await pod.waitFor('agent', () => JSON.parse(fs.readFileSync(pod.path(bootstrap))));
    const preload = appModeOf(pod) === 'auto' ? ['-r', 'xds-mesh/auto'] : [];
    const settings = {
      CONTROL_SOCKET: socketPath,
      SEEN_FOLDER: `${this.rig.folder}/state`,
      ...env,
    };
    if (!this.#logsRead.has(name)) this.#logsRead.set(name, pod.log().length);
    pod.start([process.execPath, ...preload, APP], { env: settings });
    await pod.waitFor('app', async () => (await this.appState(name)).waiting === 0 || !listens);
  }

  /** The `pid` of a process of the application, and how many of its ports are `waiting` to open. */
  async appState(name) {
    const socketPath = `${this.rig.pod(name).folder}/control.sock`;
    return JSON.parse(await post({ socketPath, path: '/', agent: false }));
  }

  /** Makes one request, in which `{pod}` and `{ip}` stand for `subject`. That sends it by default. */
  async call({ expect, from = '{pod}', reply, headers, ...rest }, subject = 'web-mesh') {
    const id = `case-${crypto.randomBytes(8).toString('hex')}`;
    const own = { 'x-case': id, ...(reply && { 'x-reply': JSON.stringify(reply) }) };
    const text = JSON.stringify({ ...rest, id, from, headers: { ...own, ...headers } })
      .replaceAll('{id}', id)
      .replaceAll('{pod}', subject)
      .replace(/\{ip(?::([\w-]+))?\}/g, (_, name = subject) => this.rig.pod(name).ip);
    const socketPath = `${this.rig.pod(JSON.parse(text).from).folder}/control.sock`;
    const answer = JSON.parse(await post({ socketPath, method: 'POST', agent: false }, text));

    const file = path.join(this.rig.folder, 'state', id);
    const read = () =>
      (fs.existsSync(file) ? fs.readFileSync(file, 'utf8').match(/.+/g) : []) ?? [];
    // A mirror may arrive after the answer. If it never does, the case's expectation says so.
    const count = Array.isArray(expect?.seen) ? expect.seen.length : 0;
    await until('arrivals', () => read().length >= count, 2).catch(() => {});
    const seen = read().map(line => JSON.parse(line));
    if (rest.unordered) seen.sort((a, b) => a.pod.localeCompare(b.pod));
    return { ...answer, seen };
  }

  /** Asserts that a request has the outcome that it expects with both pods, and no other difference. */
  async compare(t, request, pods = ['web-sidecar', 'web-mesh']) {
    const { expect, expectOurs, name, times = 1, tally, ...rest } = request;
    if (!expect) throw new Error(`The case ${JSON.stringify(rest)} expects nothing`);
    const faults = new Set();
    const answers = [];
    for (const [i, pod] of pods.entries()) {
      const wanted = { ending: 'complete', ...expect, ...(i > 0 && expectOurs) };
      const all = [];
      while (all.length < times) all.push(await this.call({ ...rest, expect: wanted }, pod));
      for (const answer of all) {
        const error = answer.error ? ` (${answer.error})` : '';
        for (const fault of unmet(answer, wanted)) faults.add(`${pod}: ${fault}${error}`);
      }
      if (tally && !tally(all)) faults.add(`${pod}: the answers together fail ${tally}`);
      answers.push(normalize(all.at(-1), this.rig.pod(pod)));
    }
    // Answers that are tallied are meant to vary, so no two of them can be compared.
    // An answer that is not as expected would differ in every value, which only hides its fault.
    const found = tally || faults.size > 0 ? [] : differences(...answers, request);
    for (const { what, sidecar, ours } of found.filter(each => !each.allowed)) {
      faults.add(
        `${what}: ${JSON.stringify(sidecar)} with a sidecar, ${JSON.stringify(ours)} ours`,
      );
    }
    for (const kind of new Set(found.map(each => each.allowed).filter(Boolean))) {
      this.allowed.set(kind, (this.allowed.get(kind) ?? 0) + 1);
    }
    if (!tally) this.compared++;
    const title = name ?? JSON.stringify(rest).replaceAll('"', '').slice(1, 200).replace(/\}$/, '');
    assertNone(t, [...faults], title);
  }

  async compareAll(t, requests, pods) {
    for (const request of requests) await this.compare(t, request, pods);
  }

  /** The NACKs and the lines that our pods' applications have printed since the last call. */
  complaints() {
    const ours = this.rig.pods.filter(pod => appModeOf(pod) === 'auto');
    const nacks = this.rig.nacks().slice(this.#nacksRead);
    this.#nacksRead += nacks.length;
    return ours.flatMap(pod => {
      const log = pod.log();
      const lines = log.slice(this.#logsRead.get(pod.name) ?? log.length).match(/.+/g) ?? [];
      this.#logsRead.set(pod.name, log.length);
      return [...nacks.filter(each => each.pod === pod.name).map(each => each.message), ...lines];
    });
  }
}

module.exports = { Shop, assertNone };
