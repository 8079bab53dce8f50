// Turns discovery responses into updates. Each resource is decoded only when it is reached.
import type {
  Delivered,
  DeliveredList,
  RepeatHolder,
  ReportedError,
  Update,
} from '../resources/delivery';
import * as wire from '../wire/config';
import { splitRepeated } from '../wire/fields';
import { asBuffer, toMilliseconds } from '../wire/scalars';

const RESOURCES_FIELD = 2;
const WRAPPER = '/envoy.service.discovery.v3.Resource';
const NO_ALIASES: readonly string[] = [];
const FIELD_1 = 0x0a;
const FIELD_2 = 0x12;
/** Repeats are told in runs, so that whoever reads the list may pause between them. */
const MAX_RUN = 32;
/** This is well below the longest string that V8 can make. */
const MAX_TEXT_BYTES = 128 * 1024 * 1024;

export interface Response extends Update {
  readonly typeUrl: string;
  readonly nonce: string;
}

/** Throws if the envelope is unreadable. */
export function readResponse(bytes: Buffer): Response {
  const { rest, bounds } = splitRepeated(bytes, RESOURCES_FIELD);
  const message = wire.discovery.DiscoveryResponse.decode(rest);
  const version = message.versionInfo;
  const resources = new AnyList(bytes, bounds, item => {
    const any = wire.Any.decode(item);
    if (any.type_url.endsWith(WRAPPER)) {
      return unwrap(wire.discovery.Resource.decode(asBuffer(any.value)), version);
    }
    return { name: '', aliases: NO_ALIASES, version, ttlMs: undefined, body: bodyOf(any) };
  });
  const { typeUrl, nonce } = message;
  const errors = message.resourceErrors.map(readError);
  return { stateOfTheWorld: true, typeUrl, nonce, version, resources, removed: [], errors };
}

/** Throws if the envelope is unreadable. */
export function readDeltaResponse(bytes: Buffer): Response {
  const { rest, bounds } = splitRepeated(bytes, RESOURCES_FIELD);
  const message = wire.discovery.DeltaDiscoveryResponse.decode(rest);
  return {
    stateOfTheWorld: false,
    typeUrl: message.typeUrl,
    nonce: message.nonce,
    version: message.systemVersionInfo,
    resources: new ItemList(bytes, bounds, item => {
      const resource = wire.discovery.Resource.decode(item);
      return unwrap(resource, resource.version);
    }),
    removed: message.removedResources.concat(message.removedResourceNames.map(({ name }) => name)),
    errors: message.resourceErrors.map(readError),
  };
}

function unwrap(resource: wire.Resource, version: string): Delivered {
  const any = resource.resource;
  return {
    name: resource.name || (resource.resourceName?.name ?? ''),
    aliases: resource.aliases,
    version,
    ttlMs: resource.ttl ? toMilliseconds(resource.ttl) : undefined,
    // A message with only default values has a type but no bytes, and is no heartbeat.
    body: any && (any.type_url || any.value.length > 0) ? bodyOf(any) : undefined,
  };
}

function bodyOf(any: wire.Any): Delivered['body'] {
  return { typeUrl: any.type_url, bytes: asBuffer(any.value) };
}

function readError({ resourceName, errorDetail }: wire.ResourceError): ReportedError {
  const { code = 0, message = '' } = errorDetail ?? {};
  return { name: resourceName?.name ?? '', code, message };
}

/** The resources of a response, as they lie in its bytes. */
class ItemList implements DeliveredList {
  constructor(
    protected readonly bytes: Buffer,
    /** The start and the end of each item in turn. */
    protected readonly bounds: readonly number[],
    private readonly read: (item: Buffer) => Delivered,
  ) {}

  *[Symbol.iterator](): Generator<Delivered | Error> {
    for (let i = 0; i < this.bounds.length; i += 2) yield this.at(i);
  }

  protected at(i: number): Delivered | Error {
    try {
      return this.read(this.bytes.subarray(this.bounds[i], this.bounds[i + 1]));
    } catch (error) {
      return error as Error;
    }
  }
}

/** A list whose items are `Any` messages. */
class AnyList extends ItemList {
  /** Parts of one string cost far less to make and to compare than as many buffers. */
  *without(typeUrl: string, holder: RepeatHolder): Generator<Delivered | Error | number> {
    const { bytes, bounds } = this;
    if (bytes.length > MAX_TEXT_BYTES || !/^[ -~]{1,127}$/.test(typeUrl)) {
      yield* this;
      return;
    }
    const text = bytes.toString('latin1');
    const head =
      String.fromCharCode(FIELD_1, typeUrl.length) + typeUrl + String.fromCharCode(FIELD_2);
    let run = 0;
    for (let i = 0; i < bounds.length; i += 2) {
      const isRepeat = offer(text.slice(bounds[i], bounds[i + 1]), head, holder);
      if (isRepeat && ++run < MAX_RUN) continue;
      if (run > 0) yield run;
      run = 0;
      if (!isRepeat) yield this.at(i);
    }
  }
}

/**
 * Knows only the usual layout: `head`, then a value that fills the item and begins with its name.
 * Any other is left to the decoder.
 */
function offer(item: string, head: string, holder: RepeatHolder): boolean {
  if (item.slice(0, head.length) !== head) return false;
  const value = sizedAt(item, head.length, true);
  return value.charCodeAt(0) === FIELD_1 && holder.takeRepeat(sizedAt(value, 1, false), value);
}

/** The bytes that the length at `start` counts. Empty if they overrun, or leave some of `all`. */
function sizedAt(text: string, start: number, all: boolean): string {
  let length = 0;
  let at = start;
  for (let shift = 0; shift < 28; shift += 7) {
    const byte = text.charCodeAt(at++);
    length |= (byte & 0x7f) << shift;
    if (byte > 0x7f) continue;
    const left = text.length - at;
    return (all ? length === left : length <= left) ? text.slice(at, at + length) : '';
  }
  return '';
}
