// Envoy's filter that leaves fixed metadata for later filters, by which kgateway turns those off.
import type { Validation } from '../resources/validation';
import type { Stream } from '../routing/stream';
import { isObject } from '../util/collections';
import { envoy } from '../wire/generated/set-metadata';
import { fromStruct } from '../wire/struct';
import type { FilterType } from './filter';

const { Config } = envoy.extensions.filters.http.set_metadata.v3;

interface Entry {
  readonly namespace: string;
  readonly overwrites: boolean;
  /** A Map, which no dump shows, since a value may be a key. */
  readonly fields: ReadonlyMap<string, unknown>;
}

export const setMetadata: FilterType<readonly Entry[]> = {
  type: 'envoy.extensions.filters.http.set_metadata.v3.Config',
  sides: ['inbound'],
  parse(bytes, check) {
    const { metadataNamespace, value, metadata } = check.decode(Config, bytes);
    const own = value
      ? validateEntry({ metadataNamespace, value, allowOverwrite: true }, check)
      : [];
    return [
      ...own,
      ...check.each('metadata', metadata, entry => validateEntry(entry, check)).flat(),
    ];
  },
  create(config, { inChain }) {
    const entries = config === inChain ? config : [...inChain, ...config];
    const apply = (stream: Stream): undefined => {
      for (const { namespace, overwrites, fields } of entries) {
        const before = stream.metadata.get(namespace);
        // A filter leaves `undefined` under a key for which it found nothing.
        const isTaken = isObject(before) && Object.values(before).some(each => each !== undefined);
        if (isTaken && !overwrites) continue;
        stream.setRouteMetadata(namespace, merge(before, Object.fromEntries(fields)));
      }
    };
    return {
      onRequest: apply,
      onReroute: apply,
      foresee: stream => apply(stream) ?? {},
      guardsRoute: true,
    };
  },
};

/** Gives an empty list for one that sets nothing. */
function validateEntry(
  {
    metadataNamespace,
    value,
    allowOverwrite,
  }: envoy.extensions.filters.http.set_metadata.v3.Metadata,
  check: Validation,
): Entry[] {
  const namespace = metadataNamespace || check.reject('metadata_namespace', 'is required');
  // Handlers take what is there for the claims of a verified token.
  if (namespace.startsWith('xds_mesh.')) check.reject('metadata_namespace', 'is reserved');
  if (!value) return [];
  // Metadata is JSON, in which a NaN is null.
  const json = JSON.parse(JSON.stringify(fromStruct(value))) as object;
  return [{ namespace, overwrites: allowOverwrite, fields: new Map(Object.entries(json)) }];
}

/** As in Envoy, objects are merged, lists are joined, and any other value is replaced. */
function merge(before: unknown, value: unknown): unknown {
  if (Array.isArray(before) && Array.isArray(value)) return before.concat(value);
  if (!isObject(before) || !isObject(value)) return value;
  const kept = new Map(Object.entries(before));
  for (const [key, each] of Object.entries(value)) kept.set(key, merge(kept.get(key), each));
  return Object.fromEntries(kept);
}
