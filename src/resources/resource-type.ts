import { XdsError } from '../util/errors';
import { kindOf } from '../util/text';
import { readName } from '../wire/fields';
import { isV2, wrongType } from './type-url';
import type { Validation } from './validation';

/** A kind of xDS resource, whose decoded values are `T`. */
export interface ResourceType<T> {
  readonly typeUrl: string;
  /** Never set: it only carries `T` to `watch`. */
  readonly value?: T;
  /** @internal What messages call it. */
  readonly label: string;
  /** @internal */
  readonly fullState: boolean;
  /** @internal Whether a name that ends in `/*` stands for a collection of them. */
  readonly hasGlobs?: boolean;
  /** @internal Envoy keeps using one that a Delta response removes, while anything names it. */
  readonly outlivesRemoval?: boolean;
  /** @internal Its values are kept out of dumps. */
  readonly opaque?: boolean;
  /** @internal It is kept neither after its removal nor after its last subscriber has left. */
  readonly isSecret?: boolean;
  /** @internal A sidecar is sent all of them and uses few, so the rest may be kept as bytes alone. */
  readonly isMostlyUnused?: boolean;
  /** @internal A resource with no body does not exist, and is never a heartbeat. */
  readonly bodilessIsAbsent?: boolean;
  /** @internal In milliseconds: how long a value lasts unless it is delivered again. */
  staleAfter?(value: T): number | undefined;
  /** @internal What no two resources from one source may share. */
  keyOf?(value: T): string;
  /** @internal */
  nameOf(bytes: Uint8Array): string;
  /** @internal The bytes are a view of a whole response, and must not be kept. */
  decode(bytes: Uint8Array, check: Validation): T;
}

export interface ResourceTypeDefinition<T> {
  /** Such as `type.googleapis.com/acme.flags.v1.Flags`. */
  readonly typeUrl: string;
  /** Decodes and validates one resource. Throw to NACK it; the last good value is kept. */
  readonly decode: (bytes: Uint8Array) => T;
  /** The resource's name. By default it is the string in field 1, as in all of Envoy's types. */
  readonly name?: (bytes: Uint8Array) => string;
  /**
   * Whether every State-of-the-World response lists all subscribed resources, so that one left
   * out has been deleted, as for Listeners and Clusters. False by default.
   */
  readonly fullState?: boolean;
}

/** Makes a resource type of your own, to pass to `XdsClient.watch`. */
export function defineResourceType<T>(definition: ResourceTypeDefinition<T>): ResourceType<T> {
  const { typeUrl, decode, name, fullState = false } = definition;
  if (typeof typeUrl !== 'string' || !typeUrl || typeof decode !== 'function') {
    throw new TypeError('A resource type needs a `typeUrl` string and a `decode` function');
  }
  if (isV2(typeUrl)) {
    throw new XdsError('UNSUPPORTED_VERSION', `The resource ${wrongType(typeUrl, '')}`);
  }
  return {
    typeUrl,
    label: kindOf(typeUrl),
    fullState,
    opaque: true,
    nameOf: name ?? readName,
    // A copy, since the user's value may keep views of it.
    decode: bytes => decode(Buffer.from(bytes)),
  };
}
