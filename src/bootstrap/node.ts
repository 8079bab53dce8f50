import type { NodeIdentity } from '../rpc/server-config';
import { quote } from '../util/text';
import type { Field } from './field';

/** Each level is three nested messages on the wire, and protobuf parsers stop at 100. */
const MAX_METADATA_DEPTH = 30;

/** A copy, so that later changes to a caller's object have no effect. */
export function readJsonObject(field: Field): Record<string, unknown> {
  const copyObject = (object: object, depth: number, topKey?: string): Record<string, unknown> =>
    Object.fromEntries(
      Object.entries(object)
        .filter(([, value]) => value !== undefined)
        .map(([key, value]) => [key, copy(value, depth + 1, topKey ?? key)]),
    );
  const copy = (value: unknown, depth: number, topKey: string): unknown => {
    if (value === null || typeof value === 'string' || typeof value === 'boolean') return value;
    if (Number.isFinite(value)) return value;
    if (!/^\[object (Object|Array)]$/.test(Object.prototype.toString.call(value))) {
      throw field.error(`has a value under ${quote(topKey)} that JSON cannot hold`);
    }
    if (depth >= MAX_METADATA_DEPTH) {
      throw field.error(`is nested deeper than the limit of ${MAX_METADATA_DEPTH}`);
    }
    return Array.isArray(value)
      ? Array.from(value, item => copy(item, depth + 1, topKey))
      : copyObject(value as object, depth, topKey);
  };
  return copyObject(field.object(), 0);
}

export function readNode(node: Field): NodeIdentity {
  const locality = node.get('locality');
  const metadata = node.get('metadata');
  return {
    id: node.get('id').string(),
    cluster: node.get('cluster').string(),
    ...(locality.isSet && {
      locality: {
        region: locality.get('region').string(),
        zone: locality.get('zone').string(),
        subZone: locality.get('sub_zone').string(),
      },
    }),
    ...(metadata.isSet && { metadata: readJsonObject(metadata) }),
  };
}
