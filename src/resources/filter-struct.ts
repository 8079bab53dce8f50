// A filter's configuration may come as JSON in a TypedStruct (gRFC A39). Reading it needs the
// JSON bridge, which is slow to load.
import { toJson } from 'protobufjs/ext/protojson.js';
import { messageOf } from '../util/errors';
import { encodeJson, root } from '../wire/json';
import type { Validation } from './validation';

/** The bytes that the configuration would have had as a message of its own `type`. */
export function encodeFilterStruct(type: string, bytes: Uint8Array, check: Validation): Uint8Array {
  // The xds and udpa messages are the same on the wire.
  const { value } = check.decode(root.lookupType('xds.type.v3.TypedStruct'), bytes) as {
    value?: object | null;
  };
  try {
    return encodeJson(type, value ? toJson(root.lookupType('google.protobuf.Struct'), value) : {});
  } catch (error) {
    check.reject('value', `does not fit ${type}: ${messageOf(error)}`);
  }
}
