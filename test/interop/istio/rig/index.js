'use strict';

// A live Istio on one Linux machine, in network namespaces that have no route out. Its whole state
// is in one folder, so `new Rig(folder)` joins a rig that another program started.

const crypto = require('node:crypto');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const YAML = require('yaml');
const { API_PORT, Kubernetes, relayOf, request } = require('./kubernetes');
const { HUB_IP, ISTIODS, ISTIOD_IP, SERVICE_RANGE } = require('./network');
const { Pod } = require('./pod');
const { Processes, run, until } = require('./processes');
const { settle } = require('./settle');

const ON_PATH = 'etcd kube-apiserver kube-controller-manager helm ip nft nsenter setpriv unshare';
const MESH_CONFIG = '/api/v1/namespaces/istio-system/configmaps/istio';
const FIRST_POD_NUMBER = 11;

/** Gives the paths of Istio's and Envoy's files, or throws with all that is missing. */
function findPrograms() {
  const missing = new Set();
  const under = (variable, file = '') => {
    const found = path.resolve(process.env[variable] ?? '', file);
    if (!process.env[variable]) missing.add(`the variable ${variable}`);
    else if (!fs.existsSync(found)) missing.add(`${found} (from ${variable})`);
    return found;
  };
  const programs = {
    istiod: under('ISTIO_BIN', 'pilot-discovery'),
    agent: under('ISTIO_BIN', 'pilot-agent'),
    crds: under('ISTIO_SRC', 'manifests/charts/base/files/crd-all.gen.yaml'),
    chart: under('ISTIO_SRC', 'manifests/charts/istio-control/istio-discovery'),
    bootstrapTemplate: under('ISTIO_SRC', 'tools/packaging/common/envoy_bootstrap.json'),
    version: under('ISTIO_SRC', 'VERSION'),
    envoy: under('ENVOY_BIN'),
  };
  const folders = process.env.PATH.split(path.delimiter);
  for (const name of ON_PATH.split(' ')) {
    if (!folders.some(each => fs.existsSync(`${each}/${name}`))) missing.add(`${name} on the PATH`);
  }
  if (process.getuid() !== 0) missing.add('root, to make namespaces');
  if (missing.size > 0) throw new Error(`The Istio rig needs ${[...missing].join(', ')}`);
  return programs;
}

/** Takes objects, YAML text, Lists and arrays of them, and gives the objects. */
function toObjects(input) {
  if (typeof input === 'string') {
    return toObjects(YAML.parseAllDocuments(input, { merge: true }).map(each => each.toJS()));
  }
  if (Array.isArray(input)) return input.flatMap(toObjects);
  if (!input) return [];
  return input.kind === 'List' ? toObjects(input.items) : [input];
}

class Rig {
  constructor(folder) {
    this.folder = path.resolve(folder);
    this.programs = findPrograms();
    this.processes = new Processes(this.folder);
    this.kubernetes = new Kubernetes(this.folder);
    // Without CLOUD_PLATFORM, Istio's programs look for a cloud's metadata server.
    this.env = { PATH: process.env.PATH, HOME: this.folder, CLOUD_PLATFORM: 'none' };
  }

  get isUp() {
    return this.processes.pid('hub') !== undefined;
  }

  get istioVersion() {
    return fs.readFileSync(this.programs.version, 'utf8').trim();
  }

  /** The pods that have been started. */
  get pods() {
    return fs.readdirSync(`${this.folder}/pods`).map(name => this.pod(name));
  }

  /** A pod's name must be unique across namespaces. */
  pod(name) {
    return new Pod(this, name);
  }

  /** Applies objects in order. A Pod among them does not run until `startPods`. */
  async apply(objects) {
    for (const object of toObjects(objects)) await this.kubernetes.apply(object);
  }

  /** Deletes objects, and ends the Pods among them. */
  async delete(objects) {
    for (const object of toObjects(objects)) {
      if (object.kind === 'Pod') await this.pod(object.metadata.name).destroy();
      await this.kubernetes.delete(object);
    }
  }

  /** Starts those of the pods that are not running, with their sidecars, and gives them all. */
  async startPods(...names) {
    const objects = await this.kubernetes.list('/api/v1/pods');
    for (const pod of names.map(name => this.pod(name)).filter(each => !each.pid('pause'))) {
      const object = objects.find(each => each.metadata.name === pod.name);
      if (!object) throw new Error(`Kubernetes has no Pod named ${pod.name}`);
      // An address is never used again, since peers would remember the old pod's hardware address.
      const number = Number(this.#read('next-pod'));
      this.#write('next-pod', String(number + 1));
      await pod.create(object, number);
    }
    return names.map(name => this.pod(name));
  }

  /** Tells Kubernetes that a Pod is ready at an address, whether or not anything runs there. */
  async setRunning(metadata, ip) {
    const conditions = [{ type: 'Ready', status: 'True' }];
    const status = { phase: 'Running', podIP: ip, podIPs: [{ ip }], hostIP: HUB_IP, conditions };
    const path = await this.kubernetes.pathOf({ apiVersion: 'v1', kind: 'Pod', metadata });
    await this.kubernetes.patch(`${path}/status`, { status });
  }

  /** Gives DNS these names outside the cluster, each with pods or addresses, in place of the last. */
  setNames(names = {}) {
    const addressOf = target => (/^[\d.]+$/.test(target) ? target : this.pod(target).ip);
    const records = Object.entries(names).map(([name, to]) => [name, [to].flat().map(addressOf)]);
    this.#write('names.json', JSON.stringify(Object.fromEntries(records)));
  }

  /** Sets the mesh config to the chart's with these top-level fields, and waits for istiod. */
  async setMeshConfig(fields = {}) {
    const mesh = YAML.stringify({ ...YAML.parse(this.#read('mesh-config.yaml')), ...fields });
    const { data } = await this.kubernetes.get(MESH_CONFIG);
    if (YAML.stringify(YAML.parse(data.mesh)) === mesh) return;
    const read = async name => JSON.stringify(await this.debug('mesh', name));
    const before = await read('istiod');
    await this.kubernetes.patch(MESH_CONFIG, { data: { mesh } });
    for (const { name } of ISTIODS) {
      await until(`${name} to change its mesh config`, async () => (await read(name)) !== before);
    }
  }

  /** Waits until the named pods are connected, and every client has answered for what is applied. */
  settle(pods = []) {
    return settle(this, pods);
  }

  /** Reads one of istiod's debug pages, such as `syncz`. */
  async debug(page, istiod = 'istiod') {
    return JSON.parse(await this.#askIstiod(istiod, `/debug/${page}`));
  }

  /** The NACKs that istiod has logged, as `{ pod, message }`. */
  nacks() {
    const logs = ISTIODS.map(({ name }) => this.processes.log(name)).join('');
    const found = logs.matchAll(/ADS:\S+ ACK ERROR ([^.\s]+).*/g);
    return [...found].map(([message, pod]) => ({ pod, message }));
  }

  /** Starts each istiod that is not running, with these extra variables. */
  async startIstiod(env) {
    for (const { name, debugPort, webhookPort, xdsPort, env: own } of ISTIODS) {
      if (this.processes.pid(name)) continue;
      const command = this.inHub([
        ...[this.programs.istiod, 'discovery', `--kubeconfig=${this.folder}/kubeconfig`],
        ...['--ctrlz_port=0', '--profile=false', '--monitoringAddr=', '--grpcAddr='],
        `--httpAddr=127.0.0.1:${debugPort}`,
        `--httpsAddr=127.0.0.1:${webhookPort}`,
        `--secureGRPCAddr=${ISTIOD_IP}:${xdsPort}`,
      ]);
      const common = {
        POD_NAME: name,
        POD_NAMESPACE: 'istio-system',
        REVISION: 'default',
        CLUSTER_ID: 'Kubernetes',
        VALIDATION_WEBHOOK_CONFIG_NAME: '',
        // A restarted istiod would wait half a minute for the lease of the one that was killed.
        ENABLE_LEADER_ELECTION: 'false',
      };
      this.processes.start(name, command, { env: { ...this.env, ...common, ...own, ...env } });
      await this.processes.waitFor(name, () => this.#askIstiod(name, '/ready').then(() => true));
    }
  }

  async stopIstiod(signal) {
    await Promise.all(ISTIODS.map(({ name }) => this.processes.stop(name, signal)));
  }

  /** The command that runs `command` in the control plane's network namespace. */
  inHub(command) {
    if (!this.isUp) throw new Error(`No rig is up in ${this.folder}`);
    return ['nsenter', `--target=${this.processes.pid('hub')}`, '--net', ...command];
  }

  async down() {
    await this.processes.stopAll(name => name !== 'hub');
    await this.processes.stop('hub');
    if (this.isTemporary) fs.rmSync(this.folder, { recursive: true, force: true });
  }

  /**
   * Starts Kubernetes and istiod, and applies mesh.yaml. It ends with this process, however that
   * ends, unless it is `detached`. Its `folder` is a temporary one by default, and `values` is a
   * file of more Helm values.
   */
  static async up({ folder, detached = false, values } = {}) {
    findPrograms();
    const rig = new Rig(folder ?? fs.mkdtempSync(path.join(os.tmpdir(), 'istio-rig-')));
    if (rig.isUp) throw new Error(`A rig is already up in ${folder}`);
    rig.isTemporary = !folder;
    try {
      await rig.#startHub(detached);
      await rig.#startKubernetes();
      await rig.#installIstio(values);
      await rig.apply(fs.readFileSync(path.join(__dirname, 'mesh.yaml'), 'utf8'));
    } catch (error) {
      await rig.down();
      throw error;
    }
    return rig;
  }

  async #startHub(detached) {
    await this.processes.stopAll();
    const relays = [API_PORT, ...ISTIODS.map(each => each.debugPort)];
    for (const port of relays) fs.rmSync(relayOf(this.folder, port), { force: true });
    for (const name of ['pids', 'log', 'pods', 'etcd', 'certs', 'state']) {
      fs.rmSync(`${this.folder}/${name}`, { recursive: true, force: true });
      fs.mkdirSync(`${this.folder}/${name}`, { recursive: true, mode: 0o700 });
    }
    this.#write('next-pod', String(FIRST_POD_NUMBER));
    this.setNames();
    const flags = [!detached && '--owned', this.isTemporary && '--temporary'].filter(Boolean);
    const hub = [process.execPath, path.join(__dirname, 'hub.js'), this.folder, ...flags];
    const options = { env: this.env, stdin: detached ? 'ignore' : 'pipe' };
    this.processes.start('hub', ['unshare', '--net', ...hub], options).stdin?.unref();
    await this.processes.waitFor('hub', () => fs.existsSync(relayOf(this.folder, API_PORT)));
  }

  async #startKubernetes() {
    const { folder } = this;
    const token = crypto.randomBytes(16).toString('hex');
    const { privateKey } = crypto.generateKeyPairSync('ec', { namedCurve: 'P-256' });
    this.#write('accounts.key', privateKey.export({ type: 'sec1', format: 'pem' }));
    this.#write('admin.token', token);
    this.#write('tokens.csv', `${token},admin,1,system:masters\n`);
    const server = `https://127.0.0.1:${API_PORT}`;
    const cluster = { server, 'certificate-authority': `${folder}/certs/apiserver.crt` };
    const kubeconfig = {
      apiVersion: 'v1',
      kind: 'Config',
      'current-context': 'rig',
      clusters: [{ name: 'rig', cluster }],
      users: [{ name: 'rig', user: { token } }],
      contexts: [{ name: 'rig', context: { cluster: 'rig', user: 'rig' } }],
    };
    this.#write('kubeconfig', JSON.stringify(kubeconfig));

    const start = (program, flags) => {
      const args = Object.entries(flags).map(([flag, value]) => `--${flag}=${value}`);
      this.processes.start(program, this.inHub([program, ...args]), { env: this.env });
    };
    const etcd = 'http://127.0.0.1:2379';
    start('etcd', {
      'data-dir': `${folder}/etcd`,
      'listen-client-urls': etcd,
      'advertise-client-urls': etcd,
      'listen-peer-urls': 'http://127.0.0.1:2380',
      'unsafe-no-fsync': true,
    });
    start('kube-apiserver', {
      'etcd-servers': etcd,
      'bind-address': '127.0.0.1',
      'advertise-address': HUB_IP,
      'endpoint-reconciler-type': 'none',
      'cert-dir': `${folder}/certs`,
      'token-auth-file': `${folder}/tokens.csv`,
      'authorization-mode': 'RBAC',
      'service-cluster-ip-range': SERVICE_RANGE,
      'service-account-key-file': `${folder}/accounts.key`,
      'service-account-signing-key-file': `${folder}/accounts.key`,
      'service-account-issuer': 'https://kubernetes.default.svc.cluster.local',
      'enable-priority-and-fairness': false,
      'allow-privileged': true,
      profiling: false,
    });
    await this.processes.waitFor('kube-apiserver', () => this.kubernetes.get('/readyz'));
    start('kube-controller-manager', {
      kubeconfig: `${folder}/kubeconfig`,
      'secure-port': 0,
      'leader-elect': false,
      'kube-api-qps': 500,
      'kube-api-burst': 500,
      controllers: ['endpointslice', 'serviceaccount', 'root-ca-certificate-publisher']
        .map(name => `${name}-controller`)
        .join(),
    });
  }

  async #installIstio(values) {
    const { kubernetes, programs } = this;
    const definitions = '/apis/apiextensions.k8s.io/v1/customresourcedefinitions';
    for (const text of fs.readFileSync(programs.crds, 'utf8').split(/^---$/m)) {
      if (/^kind:/m.test(text))
        await kubernetes.call('POST', definitions, text, 'application/yaml');
    }
    await this.apply({ apiVersion: 'v1', kind: 'Namespace', metadata: { name: 'istio-system' } });
    const templates = ['configmap', 'istiod-injector-configmap', 'mutatingwebhook'];
    const helm = [
      ...['helm', 'template', 'istiod', programs.chart, '--namespace=istio-system'],
      ...[path.join(__dirname, 'values.yaml'), values ?? []].flat().map(file => `--values=${file}`),
      ...templates.map(name => `--show-only=templates/${name}.yaml`),
    ];
    await this.apply(await run(this.inHub(helm), { env: this.env }));
    this.#write('mesh-config.yaml', (await kubernetes.get(MESH_CONFIG)).data.mesh);
    await this.startIstiod();
    const webhooks = '/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations';
    await until('the injection webhook', async () => {
      const found = await kubernetes.get(`${webhooks}/istio-sidecar-injector`);
      return found.webhooks.every(each => each.clientConfig.caBundle);
    });
  }

  #askIstiod(name, path) {
    const { debugPort } = ISTIODS.find(each => each.name === name);
    return request({ socketPath: relayOf(this.folder, debugPort), path, agent: false });
  }

  #read(file) {
    return fs.readFileSync(path.join(this.folder, file), 'utf8');
  }

  /** The hub reads some of these files at any moment, so each is replaced at once. */
  #write(file, text) {
    const target = path.join(this.folder, file);
    fs.writeFileSync(`${target}.new`, text, { mode: 0o600 });
    fs.renameSync(`${target}.new`, target);
  }
}

module.exports = { Rig, toObjects, until };
