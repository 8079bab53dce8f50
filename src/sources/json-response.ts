// Turns a DiscoveryResponse in JSON, from a file or a REST server, into an update.
import type { Delivered } from '../resources/delivery';
import { isSameType, isV2, wrongType } from '../resources/type-url';
import { kindOfPath } from '../resources/validation';
import { isObject } from '../util/collections';
import { DocumentError, MAX_JSON_DEPTH, nestsTooDeep } from '../util/document';
import type { Log } from '../util/log';
import { didYouMean } from '../util/spelling';
import { quote } from '../util/text';
import * as wire from '../wire/config';
import { encodeAny, encodeJson, JsonError, type Lenient, typeOf } from '../wire/json';
import { MAX_FIELDS } from '../wire/runtime';
import { asBuffer, toMilliseconds } from '../wire/scalars';
import { readResponse, type Response } from './responses';

const RESPONSE = 'envoy.service.discovery.v3.DiscoveryResponse';
const WRAPPER = 'envoy.service.discovery.v3.Resource';
/** Parts of the envelope that tell a client nothing. */
const UNUSED = /^(canary|control_?plane|cache_?control|metadata)$/i;
const NO_BYTES = Buffer.alloc(0);

const text = (json: unknown): string => (typeof json === 'string' ? json : '');

/** Strict JSON, within the same limits as a file. */
export function parseResponseJson(body: string): unknown {
  let problem = `is nested deeper than the limit of ${MAX_JSON_DEPTH}`;
  try {
    if (!nestsTooDeep(body)) return JSON.parse(body);
  } catch (error) {
    // The parser's own message quotes the text, which may hold a secret.
    problem = error instanceof DocumentError ? error.message : 'is not valid JSON';
  }
  throw new Error(`the response ${problem}`);
}

/** Throws if the envelope is unreadable. A resource that cannot be encoded fails alone. */
export function readDiscoveryJson(json: unknown, log: Log): Response {
  const warnOf = (subject: () => string): Lenient => ({
    onSkipped(path, suggestion) {
      const message = `${subject()} has an unknown field, which is skipped: ${path}`;
      log.warn(message + didYouMean(suggestion), `unknown field ${kindOfPath(path)}`);
    },
  });
  const { response, items } = readEnvelope(
    json,
    warnOf(() => 'A DiscoveryResponse'),
  );
  function* resources(): Iterable<Delivered | Error> {
    for (const item of items) {
      const subject = (): string => `The resource ${quote(identify(item).name)}`;
      yield readJsonResource(item, response.version, warnOf(subject));
    }
  }
  return { ...response, resources: { [Symbol.iterator]: () => resources()[Symbol.iterator]() } };
}

/** A response without its resources, and those as they were written. */
export function readEnvelope(
  json: unknown,
  lenient: Lenient,
): { response: Response; items: readonly unknown[] } {
  if (!isObject(json)) throw new JsonError('', 'must be an object with a `resources` list');
  const { resources, ...rest } = json;
  const items = isObject(resources) ? [resources] : (resources ?? []);
  if (!Array.isArray(items)) throw new JsonError('resources', 'must be a list');
  if (items.length > MAX_FIELDS) {
    throw new JsonError('resources', `has more than ${MAX_FIELDS} entries`);
  }
  const bytes = encodeJson(RESPONSE, envelopeFields(rest), lenient);
  return { response: readResponse(asBuffer(bytes)), items };
}

/** A version is only a label, so one that YAML took for a number will do. */
function envelopeFields(json: Record<string, unknown>): object {
  const isNumbered = (key: string, value: unknown): boolean =>
    typeof value === 'number' && key.startsWith('version');
  return Object.fromEntries(
    Object.entries(json)
      .filter(([key]) => !UNUSED.test(key))
      .map(([key, value]) => [key, isNumbered(key, value) ? String(value) : value]),
  );
}

const isWrapper = (item: unknown): item is Record<string, unknown> =>
  isObject(item) && isSameType(text(item['@type']), WRAPPER);

/** What can be told of a resource without encoding it. */
function identify(item: unknown): { name: string; typeUrl: string } {
  const body = isWrapper(item) ? item.resource : item;
  const fields = isObject(body) ? body : {};
  const name = text(fields.name ?? fields.cluster_name ?? fields.clusterName);
  return { name: (isWrapper(item) && text(item.name)) || name, typeUrl: text(fields['@type']) };
}

/** Reads one item of `resources`. Returns an Error only if it is faulty and has no name either. */
export function readJsonResource(
  item: unknown,
  version: string,
  lenient: Lenient,
): Delivered | Error {
  const { name, typeUrl } = identify(item);
  const plain = { name, aliases: [], version, ttlMs: undefined };
  try {
    if (!isWrapper(item)) return { ...plain, body: encodeBody(item, lenient) };
    const { '@type': _type, resource, ...rest } = item;
    const wrapper = wire.discovery.Resource.decode(
      asBuffer(encodeJson(WRAPPER, envelopeFields(rest), lenient)),
    );
    return {
      name: wrapper.name || wrapper.resourceName?.name || name,
      aliases: wrapper.aliases,
      version,
      ttlMs: wrapper.ttl ? toMilliseconds(wrapper.ttl) : undefined,
      body: resource == null ? undefined : encodeBody(resource, lenient),
    };
  } catch (error) {
    const invalid = error as Error;
    return name ? { ...plain, invalid, body: { typeUrl, bytes: NO_BYTES } } : invalid;
  }
}

function encodeBody(json: unknown, lenient: Lenient): Delivered['body'] {
  if (!isObject(json)) throw new Error('it must be an object with an "@type"');
  const { typeUrl, bytes } = encodeAny(json, lenient);
  if (typeOf(typeUrl)) return { typeUrl, bytes: asBuffer(bytes) };
  // Its body came out empty, which a decoder would take for a message of default values.
  const problem = wrongType(typeUrl, 'which has no schema here');
  throw new Error(`it ${problem}${isV2(typeUrl) ? '' : ', so it can only be read in binary'}`);
}
