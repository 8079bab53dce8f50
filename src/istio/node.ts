// Who we tell istiod that we are: the node that Istio's injector and agent would make of the pod.
import { networkInterfaces } from 'node:os';
import type { NodeIdentity } from '../rpc/server-config';
import { isObject } from '../util/collections';
import type { Log } from '../util/log';
import { quote } from '../util/text';
import { DEFAULT_ADDRESS, isTrue, type Pod, type Strings } from './pod';

export type NodeType = 'sidecar' | 'router';

/** istiod holds back what a proxy of this version would not know. */
const ISTIO_VERSION = '1.32.0';
const TLS_MODE = 'security.istio.io/tlsMode';
const CANONICAL_NAME = 'service.istio.io/canonical-name';
const CANONICAL_REVISION = 'service.istio.io/canonical-revision';
/** It repeats the pod's manifest, with any secrets in its variables, and istiod does not read it. */
const LAST_APPLIED = 'kubectl.kubernetes.io/last-applied-configuration';

/** With these, istiod would send what only the agent or Envoy can use, or would leave policy out. */
const WITHHELD = [
  'GENERATOR',
  'ENABLE_HBONE',
  'DNS_CAPTURE',
  'DNS_AUTO_ALLOCATE',
  'ENABLE_SELF_DISCOVERY',
];

/**
 * A node's ProxyConfig replaces the whole of the mesh's `defaultConfig`, which the injector merges
 * in and we cannot see. So it is sent only if it has one of these, which istiod reads.
 */
const READ_BY_ISTIOD = ['proxyHeaders', 'gatewayTopology', 'tracing', 'connectionSettings'];

export function nodeOf(pod: Pod, type: NodeType, log: Log): NodeIdentity {
  const { name, namespace, env, proxyConfig } = pod;
  warnOfOmissions(pod, type, log);
  const given = metadataOf(pod, log);
  const owner = ownerOf(pod);
  const workload =
    env.ISTIO_META_WORKLOAD_NAME || pod.labels['service.istio.io/workload-name'] || owner.name;
  const labels = labelsOf(pod, workload);
  const { [LAST_APPLIED]: _manifest, ...annotations } = pod.annotations;
  const network = labels['topology.istio.io/network'];
  const app = labels.app ?? labels['app.kubernetes.io/name'] ?? labels[CANONICAL_NAME];
  const { serviceCluster, meshId } = proxyConfig;
  const isNamed =
    typeof serviceCluster === 'string' && !['', 'istio-proxy'].includes(serviceCluster);
  return {
    id: `${type}~${pod.ip}~${name}.${namespace}~${namespace}.svc.${pod.clusterDomain}`,
    cluster: isNamed ? serviceCluster : `${app}.${namespace}`,
    locality: localityOf(labels),
    metadata: {
      ISTIO_VERSION,
      MESH_ID: typeof meshId === 'string' && meshId ? meshId : pod.trustDomain,
      OWNER: `kubernetes://apis/${owner.api}/namespaces/${namespace}/${owner.kind}s/${owner.name}`,
      ...(type === 'sidecar' && { INTERCEPTION_MODE: 'REDIRECT' }),
      ...(network && { NETWORK: network }),
      ...given,
      ...(READ_BY_ISTIOD.some(field => proxyConfig[field]) && { PROXY_CONFIG: proxyConfig }),
      NAME: name,
      NAMESPACE: namespace,
      SERVICE_ACCOUNT: pod.serviceAccount,
      WORKLOAD_NAME: workload,
      CLUSTER_ID: pod.clusterId,
      INSTANCE_IPS: addressesOf(pod).join(),
      LABELS: labels,
      ANNOTATIONS: annotations,
    },
  };
}

/** The injector or the agent would have seen to these, and the pod works without them, but worse. */
function warnOfOmissions({ labels, discovery, env }: Pod, type: NodeType, log: Log): void {
  if (type === 'sidecar' && labels[TLS_MODE] === undefined) {
    log.warn(
      `The pod lacks the label ${TLS_MODE}, so callers in the mesh reach it in plaintext, with no ` +
        `identity, and STRICT mode refuses them: add the label ${TLS_MODE}: istio to its template`,
    );
  }
  const revision = labels['istio.io/rev'] ?? 'default';
  if (revision !== 'default' && discovery.address === DEFAULT_ADDRESS) {
    log.warn(
      `The pod's label istio.io/rev is ${quote(revision)}, but it dials the default istiod: set ` +
        `${discovery.setting} to that revision's`,
    );
  }
  if (isTrue(env.PROXY_CONFIG_XDS_AGENT)) {
    log.warn(
      "PROXY_CONFIG_XDS_AGENT needs Istio's agent, so the mesh config's caCertificates are not " +
        "trusted: add them to the root bundle of Istio's certificate authority",
    );
  }
}

/** Each `ISTIO_META_*` variable is one entry, and each `ISTIO_METAJSON_*` holds an object of them. */
function metadataOf({ env }: Pod, log: Log): Record<string, unknown> {
  const entries = Object.entries(env).flatMap(([variable, text]): [string, unknown][] => {
    if (!text) return [];
    if (variable.startsWith('ISTIO_META_')) return [[variable.slice('ISTIO_META_'.length), text]];
    return variable.startsWith('ISTIO_METAJSON_') ? entriesOf(variable, text, log) : [];
  });
  const isSent = ([key, value]: [string, unknown]): boolean => {
    if (!WITHHELD.includes(key)) return true;
    if (value !== 'false') log.warn(`ISTIO_META_${key} needs Istio's sidecar, and is ignored`);
    return false;
  };
  return Object.fromEntries(entries.filter(isSent));
}

function entriesOf(variable: string, text: string, log: Log): [string, unknown][] {
  try {
    const value: unknown = JSON.parse(text);
    if (isObject(value)) return Object.entries(value);
  } catch {
    // The parser's message may quote the value.
  }
  log.warn(`${variable} is not a JSON object, and is ignored`);
  return [];
}

/**
 * The injector reads the pod's owner, which no pod can mount. Each controller leaves its mark in the
 * pod's name and labels, though.
 */
function ownerOf({ name, labels }: Pod): { api: string; kind: string; name: string } {
  const job = labels['batch.kubernetes.io/job-name'] ?? labels['job-name'];
  if (job) {
    const cronJob = /^(.+)-\d{8,10}$/.exec(job)?.[1];
    return { api: 'batch/v1', kind: cronJob ? 'cronjob' : 'job', name: cronJob ?? job };
  }
  const stem = name.replace(/-[^-]*$/, '');
  if (labels['statefulset.kubernetes.io/pod-name']) {
    return { api: 'apps/v1', kind: 'statefulset', name: stem };
  }
  if (labels['pod-template-generation']) return { api: 'apps/v1', kind: 'daemonset', name: stem };
  const rollout = labels['rollouts-pod-template-hash'];
  const hash = labels['pod-template-hash'] ?? rollout;
  if (!hash) return { api: 'v1', kind: 'pod', name };
  // A long name is cut short before its five random characters, which may be within the hash.
  const owner = stem.endsWith(`-${hash}`) ? stem.slice(0, -hash.length - 1) : stem;
  return rollout
    ? { api: 'v1alpha1', kind: 'rollout', name: owner }
    : { api: 'apps/v1', kind: 'deployment', name: owner };
}

function labelsOf(pod: Pod, workload: string): Strings {
  const { 'pod-template-hash': _hash, ...labels } = pod.labels;
  const name = labels[CANONICAL_NAME] || labels['app.kubernetes.io/name'] || labels.app || workload;
  const revision =
    labels[CANONICAL_REVISION] || labels['app.kubernetes.io/version'] || labels.version;
  return {
    ...labels,
    [CANONICAL_NAME]: name.slice(0, 63).replace(/^[-_.]+|[-_.]+$/g, ''),
    [CANONICAL_REVISION]: revision || 'latest',
  };
}

/** Without the label, istiod takes the locality of the pod's Node. A label cannot hold a slash. */
function localityOf(labels: Strings): NodeIdentity['locality'] {
  const label = labels['topology.istio.io/locality'] ?? labels['istio-locality'];
  if (!label) return undefined;
  const [region = '', zone = '', subZone = ''] = label.split('.');
  return { region, zone, subZone };
}

/** istiod takes the first for the pod's, and sends Listeners for each family that it finds. */
function addressesOf({ ip, annotations }: Pod): string[] {
  const excluded = annotations['traffic.sidecar.istio.io/excludeInterfaces']?.split(/[\s,]+/);
  const others = Object.entries(networkInterfaces())
    .flatMap(([name, addresses = []]) => (excluded?.includes(name) ? [] : addresses))
    .filter(({ internal, address }) => !internal && !/^(169\.254\.|fe[89ab].:)/.test(address));
  return [...new Set([ip, ...others.map(({ address }) => address)])];
}
