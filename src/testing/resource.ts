import { createHash } from 'node:crypto';
import { messageOf } from '../util/errors';
import { kindOf, quote } from '../util/text';
import { encodeAny, typeOf } from '../wire/json';
import { LB_ENDPOINT, LB_ENDPOINT_COLLECTION, WRAPPER } from './type-urls';

const NAMELESS = [LB_ENDPOINT, LB_ENDPOINT_COLLECTION];

/** A resource in proto-JSON, with fields in snake_case or camelCase. */
export interface JsonResource {
  '@type': string;
  // Tests reach into a resource to change it.
  // eslint-disable-next-line @typescript-eslint/no-explicit-any
  [field: string]: any;
}

/** Bytes that are served as they are: a type of your own, or a resource that is broken. */
export interface RawResource {
  typeUrl: string;
  name: string;
  bytes: Uint8Array;
  ttlMs?: number;
  aliases?: readonly string[];
}

export type Resource = JsonResource | RawResource;
export type Nested<T> = T | readonly Nested<T>[];

export interface ResourceKey {
  typeUrl: string;
  name: string;
}

/** A resource as the control plane holds it: encoded once, whatever the number of clients. */
export interface Entry extends Readonly<RawResource> {
  /** A digest of the content, so that it also means the same to another control plane. */
  readonly version: string;
  readonly aliases: readonly string[];
  /** Whether its body may not tell its name, so that State of the World needs the envelope. */
  readonly enveloped: boolean;
  /** The text that REST serves. */
  readonly json?: string;
}

export function flatten<T>(items: readonly Nested<T>[]): T[] {
  return (items as unknown[]).flat(Infinity) as T[];
}

export function keyOf(resource: Resource | ResourceKey): ResourceKey {
  const fields = Object(resource) as Record<string, unknown>;
  if (fields['@type'] === WRAPPER) {
    const inner = fields.resource as Resource;
    return keyOf(fields.name === undefined ? inner : ({ ...inner, name: fields.name } as Resource));
  }
  const typeUrl = fields['@type'] ?? fields.typeUrl;
  if (typeof typeUrl !== 'string') {
    throw new TypeError('a resource is an object with an "@type", or { typeUrl, name, bytes }');
  }
  const name = fields.name ?? fields.cluster_name ?? fields.clusterName;
  if (typeof name !== 'string') throw new TypeError(`a ${quote(typeUrl)} resource has no name`);
  return { typeUrl, name };
}

export function toEntry(resource: Resource, keepJson: boolean): Entry {
  const { typeUrl, name } = keyOf(resource);
  try {
    const { bytes, ttlMs } = contentOf(resource, typeUrl);
    if (ttlMs !== undefined) checkTtl(ttlMs);
    const aliases = [...((resource.aliases ?? []) as readonly string[])];
    const digest = createHash('sha256')
      .update(JSON.stringify([ttlMs, aliases]))
      .update(bytes);
    const version = digest.digest('hex').slice(0, 16);
    const entry = { typeUrl, name, bytes, ttlMs, aliases, version };
    if (!('@type' in resource)) return { ...entry, enveloped: NAMELESS.includes(typeUrl) };
    const enveloped = resource['@type'] === WRAPPER && resource.name !== undefined;
    const json = keepJson
      ? JSON.stringify(resource['@type'] === WRAPPER ? { ...resource, name } : resource)
      : undefined;
    return { ...entry, enveloped, json };
  } catch (cause) {
    const kind = kindOf(typeUrl);
    throw new TypeError(`cannot serve ${kind} ${quote(name)}: ${messageOf(cause)}`, { cause });
  }
}

export function checkTtl(ttlMs: number): void {
  if (!Number.isFinite(ttlMs) || ttlMs < 0) {
    throw new RangeError('a TTL is a number of milliseconds, zero or more');
  }
}

function contentOf(resource: Resource, typeUrl: string): { bytes: Uint8Array; ttlMs?: number } {
  if (!('@type' in resource)) {
    if (!(resource.bytes instanceof Uint8Array)) throw new Error('bytes must be a Uint8Array');
    return { bytes: Buffer.from(resource.bytes), ttlMs: resource.ttlMs };
  }
  if (!typeOf(typeUrl)) {
    throw new Error(`${quote(typeUrl)} is not a known type; pass { typeUrl, name, bytes }`);
  }
  if (resource['@type'] !== WRAPPER) return encodeAny(resource);
  const { bytes } = encodeAny(resource.resource);
  if (resource.ttl === undefined) return { bytes };
  const seconds = /^(\d+(?:\.\d+)?)s$/.exec(String(resource.ttl))?.[1];
  if (!seconds) throw new Error('ttl must be a duration such as "1.5s"');
  return { bytes, ttlMs: Number(seconds) * 1000 };
}

/** What the control plane serves of one type. */
export class ResourceTable {
  readonly entries = new Map<string, Entry>();
  /** The entries with a TTL, so that a heartbeat need not visit the rest. */
  readonly expiring = new Map<string, Entry>();
  /** The name that each alias stands for. */
  private readonly aliases = new Map<string, string>();
  /** Counts the changes. It is the type's State-of-the-World version. */
  revision = 0;

  constructor(readonly typeUrl: string) {}

  /** The entry with this name or alias. */
  find(name: string): Entry | undefined {
    return this.entries.get(name) ?? this.entries.get(this.aliases.get(name) ?? name);
  }

  set(entry: Entry): void {
    this.dropAliases(entry.name);
    for (const alias of entry.aliases) this.aliases.set(alias, entry.name);
    this.entries.set(entry.name, entry);
    if (entry.ttlMs === undefined) this.expiring.delete(entry.name);
    else this.expiring.set(entry.name, entry);
  }

  delete(name: string): void {
    this.dropAliases(name);
    this.entries.delete(name);
    this.expiring.delete(name);
  }

  private dropAliases(name: string): void {
    for (const alias of this.entries.get(name)?.aliases ?? []) {
      if (this.aliases.get(alias) === name) this.aliases.delete(alias);
    }
  }
}
