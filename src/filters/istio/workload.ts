// What Istio's proxies tell one another of their workloads, in each of its three encodings.
import { isObject } from '../../util/collections';
import type { Environment } from '../../util/environment';
import { google as decoding } from '../../wire/generated/istio-telemetry';
import { google as encoding } from '../../wire/generated/struct';
import { toStruct } from '../../wire/requests';
import { MessageReader } from '../../wire/runtime';
import { fromStruct } from '../../wire/struct';

/** A field that was not given is empty. */
export interface Workload {
  readonly instance: string;
  readonly name: string;
  /** `deployment`, `pod`, `job` or `cronjob`. */
  readonly kind: string;
  readonly namespace: string;
  readonly cluster: string;
  /** The canonical service and revision. */
  readonly service: string;
  readonly revision: string;
  readonly app: string;
  readonly version: string;
  readonly region: string;
  readonly zone: string;
  readonly labels: Readonly<Record<string, unknown>>;
}

const CANONICAL_NAME = 'service.istio.io/canonical-name';
const CANONICAL_REVISION = 'service.istio.io/canonical-revision';
const KINDS = ['deployment', 'pod', 'job', 'cronjob'];
export const NO_WORKLOAD = fromNodeMetadata({});

export function textOf(value: unknown): string {
  return typeof value === 'string' ? value : '';
}

function fromNodeMetadata(metadata: Readonly<Record<string, unknown>>): Workload {
  const labels = isObject(metadata.LABELS) ? metadata.LABELS : {};
  return {
    instance: textOf(metadata.NAME),
    name: textOf(metadata.WORKLOAD_NAME),
    kind: /\/(deployment|pod|job|cronjob)s\/[^/]*$/.exec(textOf(metadata.OWNER))?.[1] ?? '',
    namespace: textOf(metadata.NAMESPACE),
    cluster: textOf(metadata.CLUSTER_ID),
    service: textOf(labels[CANONICAL_NAME]),
    revision: textOf(labels[CANONICAL_REVISION]),
    app: textOf(labels['app.kubernetes.io/name'] ?? labels.app),
    version: textOf(labels['app.kubernetes.io/version'] ?? labels.version),
    region: textOf(metadata.REGION),
    zone: textOf(metadata.AVAILABILITY_ZONE),
    labels,
  };
}

export function localWorkload({ localMetadata = {}, localLocality }: Environment): Workload {
  const { region: REGION, zone: AVAILABILITY_ZONE } = localLocality ?? {};
  return fromNodeMetadata({ REGION, AVAILABILITY_ZONE, ...localMetadata });
}

/** The value of `x-envoy-peer-metadata`, which is a Struct in base64. */
export function toHeader(workload: Workload, additionalLabels: readonly string[]): string {
  const { kind, name, namespace, labels } = workload;
  const metadata = filled({
    AVAILABILITY_ZONE: workload.zone,
    CLUSTER_ID: workload.cluster,
    LABELS: filled({
      ...Object.fromEntries(additionalLabels.map(label => [label, textOf(labels[label])])),
      app: workload.app,
      [CANONICAL_NAME]: workload.service,
      [CANONICAL_REVISION]: workload.revision,
      version: workload.version,
    }),
    NAME: workload.instance,
    NAMESPACE: namespace,
    OWNER: kind && `kubernetes://apis/apps/v1/namespaces/${namespace}/${kind}s/${name}`,
    REGION: workload.region,
    WORKLOAD_NAME: name,
  });
  const bytes = encoding.protobuf.Struct.encode(toStruct(metadata)).finish();
  return Buffer.from(bytes).toString('base64');
}

function filled(fields: object): object {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== ''));
}

/** Gives undefined for a malformed value. */
export function fromHeader(value: string): Workload | undefined {
  try {
    const reader = new MessageReader(Buffer.from(value, 'base64'));
    return fromNodeMetadata(fromStruct(decoding.protobuf.Struct.decode(reader)));
  } catch {
    return undefined;
  }
}

export function toBaggage(workload: Workload): string {
  const { service, revision, app, version } = workload;
  const members = filled({
    [`k8s.${workload.kind || 'pod'}.name`]: workload.name,
    'service.name': service,
    'app.name': app === service ? '' : app,
    'service.version': revision,
    'app.version': version === revision ? '' : version,
    'k8s.namespace.name': workload.namespace,
    'k8s.cluster.name': workload.cluster,
    'k8s.instance.name': workload.instance,
    'cloud.region': workload.region,
    'cloud.availability_zone': workload.zone,
  });
  return Object.entries(members)
    .map(([key, value]) => `${key}=${encodeURIComponent(String(value))}`)
    .join();
}

export function fromBaggage(value: string): Workload {
  const members = new Map(value.split(',').map(member => member.split('=', 2) as [string, string]));
  const read = (...keys: string[]): string => keys.map(key => members.get(key)).find(Boolean) ?? '';
  const kind = KINDS.find(each => members.has(`k8s.${each}.name`)) ?? '';
  return {
    instance: read('k8s.instance.name'),
    name: read(`k8s.${kind}.name`),
    kind,
    namespace: read('k8s.namespace.name'),
    cluster: read('k8s.cluster.name'),
    service: read('service.name', 'app.name'),
    revision: read('service.version', 'app.version'),
    app: read('app.name', 'service.name'),
    version: read('app.version', 'service.version'),
    region: read('cloud.region'),
    zone: read('cloud.availability_zone'),
    labels: {},
  };
}

/** Reads the `workload` in an endpoint's `istio` metadata. */
export function fromEndpoint(value: string): Workload | undefined {
  const [name = '', namespace = '', service = '', revision = '', cluster] = value.split(';');
  if (cluster === undefined) return undefined;
  return { ...NO_WORKLOAD, name, namespace, service, revision, cluster };
}

/** Peers choose the text, so the cache is bounded by its size. */
const MAX_CACHED_CHARACTERS = 512 * 1024;
const ENTRY_OVERHEAD = 256;

/**
 * Gives the same object for the same text, for as long as it remembers that. Envoy's cache goes by
 * the id that a peer claims, which lets one peer choose the labels of another.
 */
export function cached(
  read: (value: string) => Workload | undefined,
): (value: string) => Workload | undefined {
  const known = new Map<string, Workload | null>();
  let size = 0;
  /** To compare with the last text costs far less than to hash a new string of this length. */
  let lastValue: string | undefined;
  let last: Workload | undefined;
  return value => {
    if (value === lastValue) return last;
    let workload = known.get(value);
    if (workload === undefined) {
      size += value.length + ENTRY_OVERHEAD;
      if (size > MAX_CACHED_CHARACTERS) {
        known.clear();
        size = value.length + ENTRY_OVERHEAD;
      }
      known.set(value, (workload = read(value) ?? null));
    }
    lastValue = value;
    return (last = workload ?? undefined);
  };
}
