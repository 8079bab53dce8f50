// A filter's configuration may come as JSON in a TypedStruct (gRFC A39). Reading it needs the
// JSON bridge, which is slow to load.
import { toJson } from 'protobufjs/ext/protojson.js';
import { messageOf } from '../../util/errors';
import { encodeJson, root } from '../../wire/json';
import type { Validation } from '../validation';

/** Reflection has none of our decoders' limits. */
const MAX_BYTES = 1024 * 1024;

/** The bytes that the configuration would have had as a message of its own `type`. */
export function encodeFilterStruct(type: string, bytes: Uint8Array, check: Validation): Uint8Array {
  if (bytes.length > MAX_BYTES) check.reject('', 'is a TypedStruct over the limit of 1 MiB');
  try {
    // The xds and udpa messages are the same on the wire.
    const { value } = root.lookupType('xds.type.v3.TypedStruct').decode(bytes) as {
      value?: object | null;
    };
    return encodeJson(type, value ? toJson(root.lookupType('google.protobuf.Struct'), value) : {});
  } catch (error) {
    check.reject('value', `does not fit ${type}: ${messageOf(error)}`);
  }
}
