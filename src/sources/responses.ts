// Turns discovery responses into updates. Each resource is decoded only when it is reached.
import type { Delivered, ReportedError, Update } from '../resources/delivery';
import * as wire from '../wire/config';
import { asBuffer, toMilliseconds } from '../wire/scalars';
import { splitRepeated } from '../wire/scan';
import { AnyList, ItemList } from './resource-list';

export interface Response extends Update {
  readonly typeUrl: string;
  readonly nonce: string;
}

const RESOURCES_FIELD = 2;
const WRAPPER = '/envoy.service.discovery.v3.Resource';
const NO_ALIASES: readonly string[] = [];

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
