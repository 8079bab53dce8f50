'use strict';

// The kubelet's job, with no containers. A pod is a network namespace and a mount namespace, in
// which /etc, /run, /var/lib and /usr/local/bin are its own. Its containers share all its mounts.

const fs = require('node:fs');
const path = require('node:path');
const { HUB_IP, SERVICE_RANGE } = require('./network');
const { childrenOf, readProc, run, until } = require('./processes');

const REPOSITORY = path.join(__dirname, '../../../..');
const OVERLAYS = ['/etc', '/var/lib', '/usr/local/bin'];
/** The group that tells the application's connections from its sidecar's. */
const APP_GROUP = 1000;

/** The rules that Istio's init container makes. Envoy calls the application from 127.0.0.6. */
const REDIRECTION = `
  add table ip istio
  add chain ip istio in { type nat hook prerouting priority -100; }
  add rule ip istio in tcp dport != { 15020, 15021, 15090 } redirect to :15006
  add chain ip istio out { type nat hook output priority -100; }
  add rule ip istio out ip daddr 127.0.0.0/8 return
  add rule ip istio out ip saddr 127.0.0.6 return
  add rule ip istio out oifname lo meta skgid != ${APP_GROUP} meta l4proto tcp redirect to :15006
  add rule ip istio out oifname != lo meta skgid ${APP_GROUP} meta l4proto tcp redirect to :15001`;

/** A value of the downward API. */
function fieldOf(object, fieldPath) {
  const [, part, name, key] = /^(\w+)\.(\w+)(?:\['(.*)'\])?$/.exec(fieldPath);
  const value = (key ? object[part][name]?.[key] : object[part][name]) ?? '';
  if (typeof value === 'string') return value;
  const lines = Object.entries(value).map(([label, text]) => `${label}=${JSON.stringify(text)}`);
  return lines.join('\n');
}

const expand = (text, env) => text.replace(/\$\((\w+)\)/g, (whole, name) => env[name] ?? whole);

/** Replaces a volume's files at once, as the kubelet does, by moving the link `..data`. */
function project(folder, files, mode) {
  const data = path.join(folder, '..data');
  const old = fs.existsSync(data) && fs.readlinkSync(data);
  const version = `..${process.hrtime.bigint()}`;
  fs.mkdirSync(path.join(folder, version));
  for (const [name, content] of files) {
    fs.writeFileSync(path.join(folder, version, name), content, { mode });
  }
  fs.symlinkSync(version, `${data}_tmp`);
  fs.renameSync(`${data}_tmp`, data);
  for (const [name] of files) {
    const link = path.join(folder, name);
    if (!fs.existsSync(link)) fs.symlinkSync(`..data/${name}`, link);
  }
  if (old) fs.rmSync(path.join(folder, old), { recursive: true });
}

class Pod {
  #rig;

  constructor(rig, name) {
    this.#rig = rig;
    this.name = name;
    /** A scratch folder, which has the same path inside the pod and outside it. */
    this.folder = path.join(rig.folder, 'pods', name);
  }

  /** The Pod as Kubernetes had it, after injection, when it was started or last refreshed. */
  get object() {
    return JSON.parse(fs.readFileSync(`${this.folder}/pod.json`, 'utf8'));
  }

  get ip() {
    return this.object.status.podIP;
  }

  get hasAgent() {
    return this.#proxyContainer !== undefined;
  }

  get hasEnvoy() {
    return this.hasAgent && this.object.metadata.labels?.['stock-envoy'] === 'true';
  }

  /** The ids of the processes `app`, `agent` and `envoy`, where they run. */
  get pids() {
    const agent = this.pid('agent');
    const envoy = agent && this.hasEnvoy ? childrenOf(agent)[0] : undefined;
    return { app: this.pid('app'), agent, envoy };
  }

  get #containers() {
    const { containers, initContainers = [] } = this.object.spec;
    return [...containers, ...initContainers];
  }

  get #proxyContainer() {
    return this.#containers.find(each => each.name === 'istio-proxy');
  }

  get #apiPath() {
    return `/api/v1/namespaces/${this.object.metadata.namespace}/pods/${this.name}`;
  }

  pid(process) {
    return this.#rig.processes.pid(`${this.name}.${process}`);
  }

  log(process = 'app') {
    return this.#rig.processes.log(`${this.name}.${process}`);
  }

  /** Where a file of the pod can be reached from outside it. */
  path(file) {
    return `/proc/${this.pid('pause')}/root${file.replace(/^\/var\/run\//, '/run/')}`;
  }

  /** The `command` and `env` that run a program as the application, in the repository's root. */
  asApplication(command, env) {
    const container = this.#containers.find(each => each.name !== 'istio-proxy');
    const group = ['setpriv', `--regid=${APP_GROUP}`, '--clear-groups'];
    return {
      command: this.#inside([...group, 'env', '-C', REPOSITORY, ...command]),
      env: { ...this.#environmentOf(container ?? this.#proxyContainer), ...env },
    };
  }

  /** Runs a command as the application, and gives what it printed. */
  exec(command, { env } = {}) {
    const app = this.asApplication(command, env);
    return run(app.command, { env: app.env });
  }

  /** Starts a command as the application, and gives its process id. */
  start(command, { name = 'app', env } = {}) {
    const app = this.asApplication(command, env);
    return this.#rig.processes.start(`${this.name}.${name}`, app.command, { env: app.env }).pid;
  }

  /** Waits until `check` holds, and fails at once if the process ends. */
  waitFor(process, check) {
    return this.#rig.processes.waitFor(`${this.name}.${process}`, check);
  }

  stop(process = 'app', signal = undefined) {
    return this.#rig.processes.stop(`${this.name}.${process}`, signal);
  }

  /** Writes every volume again, with new tokens and the present labels, ConfigMaps and Secrets. */
  async refreshVolumes() {
    this.#save(await this.#rig.kubernetes.get(this.#apiPath));
    const mounts = this.#containers.flatMap(each => each.volumeMounts ?? []);
    for (const [place, name] of new Map(mounts.map(each => [each.mountPath, each.name]))) {
      if (!/^\/(etc|run|var\/run|var\/lib)\//.test(place)) {
        throw new Error(`Cannot mount ${place}: only /etc, /var/run and /var/lib are a pod's own`);
      }
      const volume = this.object.spec.volumes.find(each => each.name === name);
      fs.mkdirSync(this.path(place), { recursive: true });
      if (volume.emptyDir) continue;
      const sources = volume.projected?.sources ?? [volume];
      const files = await Promise.all(sources.map(source => this.#filesOf(source)));
      project(this.path(place), files.flat(), volume.configMap?.defaultMode);
    }
  }

  /** Makes the pod's namespaces, marks it ready and starts its agent, but not its application. */
  async create(object, number) {
    const { processes } = this.#rig;
    const ip = HUB_IP.replace(/\d+$/, number);
    fs.mkdirSync(this.folder, { recursive: true });
    this.#save(object);

    const pause = ['unshare', '--net', '--mount', '--uts', 'sleep', 'infinity'];
    const { pid } = processes.start(`${this.name}.pause`, pause);
    // Until it is `sleep`, it may still be in the machine's own namespaces.
    await this.waitFor('pause', () => readProc(pid, 'comm') === 'sleep\n');
    const link = `ip link add pod${number} type veth peer name eth0 netns ${pid}
      ip link set pod${number} master br0 up`;
    await run(this.#rig.inHub(['sh', '-ec', link]));
    const overlays = OVERLAYS.map((place, i) => {
      const [upper, work] = ['upper', 'work'].map(part => `${this.folder}/${part}${i}`);
      return `mkdir ${upper} ${work}
        mount -t overlay pod -o lowerdir=${place},upperdir=${upper},workdir=${work} ${place}`;
    });
    // The two files may be links to the machine's own, so they are removed before they are written.
    const setUp = `ip link set lo up
      ip address add ${ip}/24 dev eth0
      ip link set eth0 up
      ip route add ${SERVICE_RANGE} via ${HUB_IP}
      hostname ${this.name}
      mount -t tmpfs run /run
      ${overlays.join('\n')}
      rm -f /etc/hosts /etc/resolv.conf`;
    await run(this.#inside(['sh', '-ec', setUp]));
    const search = `${object.metadata.namespace}.svc.cluster.local svc.cluster.local cluster.local`;
    this.#write('/etc/hosts', `127.0.0.1 localhost\n${ip} ${this.name}\n`);
    this.#write('/etc/resolv.conf', `nameserver ${HUB_IP}\nsearch ${search}\noptions ndots:5\n`);

    await this.#rig.setRunning(object.metadata, ip);
    await this.refreshVolumes();
    if (this.hasAgent) await this.#startAgent();
  }

  async destroy() {
    await this.#rig.processes.stopAll(name => name.startsWith(`${this.name}.`));
    fs.rmSync(this.folder, { recursive: true, force: true });
  }

  /** Without the label `stock-envoy`, the agent still writes a bootstrap and serves its sockets. */
  async #startAgent() {
    const { programs, processes } = this.#rig;
    const container = this.#proxyContainer;
    const envoy = this.hasEnvoy ? `${programs.envoy} "$@"` : 'sleep infinity';
    this.#write('/usr/local/bin/envoy', `#!/bin/sh\nexec ${envoy}\n`, { mode: 0o755 });
    const template = fs.readFileSync(programs.bootstrapTemplate);
    this.#write('/var/lib/istio/envoy/envoy_bootstrap_tmpl.json', template);
    if (this.hasEnvoy && this.#containers.some(each => each.name === 'istio-init')) {
      await run(this.#inside(['nft', REDIRECTION]));
    }
    const env = this.#environmentOf(container);
    const args = container.args.map(arg => expand(arg, env));
    const command = this.#inside([programs.agent, ...args, '--profiling=false']);
    processes.start(`${this.name}.agent`, command, { env });
  }

  async #filesOf({ serviceAccountToken, downwardAPI, configMap, secret }) {
    const { kubernetes } = this.#rig;
    const { object } = this;
    const base = `/api/v1/namespaces/${object.metadata.namespace}`;
    if (serviceAccountToken) {
      const { audience, expirationSeconds, path: file } = serviceAccountToken;
      const boundObjectRef = { kind: 'Pod', name: this.name };
      const spec = { audiences: audience && [audience], expirationSeconds, boundObjectRef };
      const tokens = `${base}/serviceaccounts/${object.spec.serviceAccountName}/token`;
      return [[file, (await kubernetes.call('POST', tokens, { spec })).status.token]];
    }
    if (downwardAPI) {
      return downwardAPI.items.map(item => [item.path, fieldOf(object, item.fieldRef.fieldPath)]);
    }
    const { name, secretName = name, optional } = configMap ?? secret;
    const source = configMap ? `${base}/configmaps/${name}` : `${base}/secrets/${secretName}`;
    const { data = {} } = await until(
      source,
      async () => (await kubernetes.get(source)) ?? optional,
    );
    const encoding = secret ? 'base64' : 'utf8';
    return Object.entries(data).map(([file, text]) => [file, Buffer.from(text, encoding)]);
  }

  #environmentOf(container) {
    const env = { ...this.#rig.env, HOSTNAME: this.name };
    for (const { name, value = '', valueFrom } of container.env ?? []) {
      if (!valueFrom) env[name] = expand(value, env);
      else if (valueFrom.fieldRef) env[name] = fieldOf(this.object, valueFrom.fieldRef.fieldPath);
      else if (valueFrom.resourceFieldRef?.resource.endsWith('cpu')) env[name] = '1';
    }
    return env;
  }

  #inside(command) {
    const pid = this.pid('pause');
    if (!pid) throw new Error(`The pod ${this.name} is not running`);
    return ['nsenter', `--target=${pid}`, '--net', '--mount', '--uts', ...command];
  }

  #save(object) {
    fs.writeFileSync(`${this.folder}/pod.json`, JSON.stringify(object));
  }

  #write(file, content, options) {
    fs.mkdirSync(path.dirname(this.path(file)), { recursive: true });
    fs.rmSync(this.path(file), { force: true });
    fs.writeFileSync(this.path(file), content, options);
  }
}

module.exports = { Pod };
