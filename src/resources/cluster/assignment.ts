// The resources that carry endpoints: a ClusterLoadAssignment, and those of LEDS (gRFC A95).
import * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/leds';
import { MessageReader, type Read } from '../../wire/runtime';
import { asBuffer, typeNameOf } from '../../wire/scalars';
import type { Endpoint, Endpoints } from '../model/clusters';
import type { ResourceType } from '../resource-type';
import { wrongType } from '../type-url';
import { FieldError, type Validation } from '../validation';
import { changesLabels, noEndpoints, validateEndpoint, validateEndpoints } from './endpoints';

const { ClusterLoadAssignment } = wire.endpoint;
/** This many bytes hold about 150 plain endpoints. */
const LARGE_ASSIGNMENT_BYTES = 4096;

/**
 * A setting that we lack fails the assignment's clusters, on the terms of `decodeCluster`.
 * @internal
 */
export function decodeAssignment(bytes: Uint8Array, check: Validation): Endpoints {
  const { value, problem } = check.containUnsupported(() =>
    bytes.length < LARGE_ASSIGNMENT_BYTES
      ? validateEndpoints(check.decode(ClusterLoadAssignment, bytes), check)
      : decodeLargeAssignment(asBuffer(bytes), check),
  );
  if (problem === undefined) return value;
  const message = ClusterLoadAssignment.decode(bytes);
  const previous = check.previous as Endpoints | undefined;
  const isServing = previous && !previous.unsupported;
  if (isServing ? !changesLabels(message, previous, check) : check.rules.nacksUnsupported) {
    throw new FieldError(problem);
  }
  return { ...noEndpoints(message.clusterName), unsupported: problem };
}

/** The key is the bytes, as Latin-1. One with a skipped setting is left out, to be reported again. */
type ByBytes = Map<string, Listed>;

const byVersion = new WeakMap<object, ByBytes>();

/** Stands for an LbEndpoint in its decoded assignment. */
class Listed {
  endpoint: Endpoint | undefined;

  constructor(
    /** This is dropped once it has been validated. */
    public message: wire.LbEndpoint | undefined,
    readonly fields: number,
    /** This is unset if the endpoint is not to be remembered. */
    public bytes: string | undefined,
  ) {}
}

class AssignmentReader extends MessageReader {
  readonly now: ByBytes = new Map();
  private readonly text: string;

  constructor(
    bytes: Buffer,
    private readonly before: ByBytes | undefined,
  ) {
    super(bytes);
    this.text = bytes.toString('latin1');
  }

  override nested<M>(read: Read<M>, name: string, index: number, earlier?: M | null): M {
    if (name !== 'lb_endpoints') return super.nested(read, name, index, earlier);
    const { pos, fields } = this;
    const end = this.size() + this.pos;
    const bytes = this.text.slice(pos, end);
    const known = end <= this.len ? this.before?.get(bytes) : undefined;
    if (known) {
      this.pos = end;
      this.fields += known.fields;
      this.now.set(bytes, known);
      return known as M;
    }
    this.pos = pos;
    const { unreadFields } = this;
    const message = super.nested(read, name, index) as wire.LbEndpoint;
    const isWhole = this.unreadFields === unreadFields;
    return new Listed(message, this.fields - fields, isWhole ? bytes : undefined) as M;
  }
}

/**
 * A large assignment is sent whole for each small change. Endpoints whose bytes were in its last
 * version are not decoded again, and keep their identity.
 */
function decodeLargeAssignment(bytes: Buffer, check: Validation): Endpoints {
  const reader = new AssignmentReader(bytes, byVersion.get(check.previous as object));
  const message = check.decode(ClusterLoadAssignment, reader);
  const value = validateEndpoints(message, check, false, entry => {
    const listed = entry as unknown as Listed;
    if (listed.endpoint) return listed.endpoint;
    const { skips } = check;
    listed.endpoint = validateEndpoint(listed.message as wire.LbEndpoint, false, check);
    if (listed.bytes && check.skips === skips) reader.now.set(listed.bytes, listed);
    listed.message = listed.bytes = undefined;
    return listed.endpoint;
  });
  byVersion.set(value, reader.now);
  return value;
}

function decodeEndpoint(bytes: Uint8Array, check: Validation): Endpoint {
  return validateEndpoint(check.decode(wire.endpoint.LbEndpoint, bytes), false, check);
}

function decodeCollection(bytes: Uint8Array, check: Validation): readonly Endpoint[] {
  const { entries } = check.decode(envoy.config.endpoint.v3.LbEndpointCollection, bytes);
  return check.each('entries', entries, ({ inlineEntry }) =>
    check.within('inline_entry.resource', () => {
      const any = inlineEntry?.resource ?? check.reject('', 'is required');
      if (typeNameOf(any.type_url) !== 'envoy.config.endpoint.v3.LbEndpoint') {
        check.reject('', wrongType(any.type_url, 'not LbEndpoint'));
      }
      return decodeEndpoint(any.value, check);
    }),
  );
}

function unnamed(): never {
  throw new Error('its type has no name field, so it must come in a Resource that names it');
}

/** One endpoint of a glob collection. Watch `…/*` for the whole collection. */
export const LbEndpointType: ResourceType<Endpoint> = {
  typeUrl: 'type.googleapis.com/envoy.config.endpoint.v3.LbEndpoint',
  label: 'LbEndpoint',
  fullState: false,
  hasGlobs: true,
  nameOf: unnamed,
  decode: decodeEndpoint,
};

/** All the endpoints of one locality. */
export const LbEndpointCollectionType: ResourceType<readonly Endpoint[]> = {
  typeUrl: 'type.googleapis.com/envoy.config.endpoint.v3.LbEndpointCollection',
  label: 'LbEndpointCollection',
  fullState: false,
  nameOf: unnamed,
  decode: decodeCollection,
};
