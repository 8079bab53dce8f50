// A large assignment is sent whole for each small change. Endpoints whose bytes were in its last
// version are not decoded again, and keep their identity.
import * as wire from '../../wire/config';
import { MessageReader, type Read } from '../../wire/runtime';
import { asBuffer } from '../../wire/scalars';
import type { Endpoint, Endpoints } from '../model/clusters';
import type { Validation } from '../validation';
import { validateEndpoint, validateEndpoints } from './endpoints';

/** By their bytes, as Latin-1. Those with a skipped setting are left out, to be reported again. */
type ByBytes = Map<string, Listed>;

const byVersion = new WeakMap<object, ByBytes>();

/** Stands for an LbEndpoint in its decoded assignment. */
class Listed {
  endpoint: Endpoint | undefined;

  constructor(
    /** Until it has been validated. */
    public message: wire.LbEndpoint | undefined,
    readonly fields: number,
    /** Unset if it is not to be remembered. */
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

export function decodeLargeAssignment(bytes: Buffer, check: Validation): Endpoints {
  const reader = new AssignmentReader(bytes, byVersion.get(check.previous as object));
  const message = check.decode(wire.endpoint.ClusterLoadAssignment, reader);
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

/** About 150 plain endpoints. */
const LARGE_ASSIGNMENT_BYTES = 4096;

export function decodeAssignment(bytes: Uint8Array, check: Validation): Endpoints {
  return bytes.length < LARGE_ASSIGNMENT_BYTES
    ? validateEndpoints(check.decode(wire.endpoint.ClusterLoadAssignment, bytes), check)
    : decodeLargeAssignment(asBuffer(bytes), check);
}
