import { Field } from '../../bootstrap/field';
import type { Delivered } from '../../resources/delivery';
import {
  isBinary,
  MAX_FILE_BYTES,
  parseBinary,
  parseText,
  requireResources,
} from '../../sources/file/format';
import { readEnvelope, readJsonResource } from '../../sources/json-response';
import { nameOf } from '../../sources/snapshot';
import type { RawResource } from '../../testing/resource';
import { CLUSTER, LISTENER, SECRET } from '../../testing/type-urls';
import { DocumentError } from '../../util/document';
import { didYouMean } from '../../util/spelling';
import { kindOf, quote } from '../../util/text';
import { readRegularFile } from '../../util/text-file';
import type { Lenient } from '../../wire/json';
import { typeNameOf } from '../../wire/scalars';
import { isBootstrap } from '../validate/bootstrap';

export interface Loaded {
  /** Each is under a label such as `Cluster "orders"`. */
  readonly resources: ReadonlyMap<string, RawResource>;
  /** The paths of fields that the schema lacks, and that so are not sent. */
  readonly unknown: readonly string[];
}

type Placed = readonly [at: string, item: Delivered | Error];

const STATIC_LISTS = { listeners: LISTENER, clusters: CLUSTER, secrets: SECRET };

/**
 * Throws unless every resource can be encoded. Whether one makes sense is for the clients to say,
 * with an ACK or a NACK.
 */
export function loadResources(file: string): Loaded {
  const bytes = readRegularFile(file, MAX_FILE_BYTES);
  const unknown: string[] = [];
  const lenient = (prefix: string): Lenient => ({
    onSkipped: (path, suggestion) => void unknown.push(prefix + path + didYouMean(suggestion)),
  });
  const items = isBinary(file)
    ? [...parseBinary(bytes).resources].map((item, i): Placed => [`resources[${i}]`, item])
    : itemsOf(parseText(file, bytes), lenient('')).map(([at, json]): Placed => [
        at,
        readJsonResource(json, '', lenient(`${at}.`)),
      ]);

  const resources = new Map<string, RawResource>();
  for (const [at, item] of items) {
    const resource = toResource(at, item);
    const label = `${kindOf(resource.typeUrl)} ${JSON.stringify(resource.name)}`;
    if (resources.has(label)) throw fault(at, `it is a second ${label}`);
    resources.set(label, resource);
  }
  return { resources, unknown };
}

function itemsOf(document: unknown, lenient: Lenient): [at: string, json: unknown][] {
  if (!isBootstrap(document)) {
    requireResources(document);
    return readEnvelope(document, lenient).items.map((item, i) => [`resources[${i}]`, item]);
  }
  const statics = new Field(document).get('static_resources');
  const items = Object.entries(STATIC_LISTS).flatMap(([list, typeUrl]) =>
    statics
      .get(list)
      .list()
      .map((item, index): [string, unknown] => {
        // Envoy lets a static Listener go without a name, and xDS does not.
        const name = typeUrl === LISTENER && { name: `listener_${index}` };
        return [item.path, { ...name, ...item.object(), '@type': typeUrl }];
      }),
  );
  if (items.length === 0) throw new DocumentError('is a bootstrap with no static resources');
  return items;
}

function toResource(at: string, item: Delivered | Error): RawResource {
  if (item instanceof Error) throw fault(at, item.message);
  const { invalid, body, ttlMs, aliases } = item;
  const name = nameOf(item);
  if (invalid) throw fault(at, `${invalid.message} (in ${quote(name)})`);
  if (!body) throw fault(at, 'resource is required');
  if (!name) throw fault(at, 'it has no name');
  if (ttlMs !== undefined && ttlMs < 0) throw fault(at, 'ttl is negative');
  const typeUrl = `type.googleapis.com/${typeNameOf(body.typeUrl)}`;
  return { typeUrl, name, bytes: body.bytes, ttlMs, aliases };
}

function fault(at: string, problem: string): Error {
  return new Error(problem.startsWith('it ') ? at + problem.slice(2) : `${at}.${problem}`);
}
