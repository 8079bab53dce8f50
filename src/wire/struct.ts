import type { google } from './generated/config';

/**
 * The names of messages that our schema lacks, and that a user's code reads as JSON. One that comes
 * in a JSON document is packed in a TypedStruct, since its fields would otherwise be lost.
 */
export const READ_AS_JSON = new Set<string>();

/** A Struct as plain JSON. Its keys are sorted, since maps have no order on the wire. */
export function fromStruct({ fields }: google.protobuf.Struct): Record<string, unknown> {
  const entries = Object.entries(fields).sort(([a], [b]) => (a < b ? -1 : 1));
  return Object.fromEntries(entries.map(([key, value]) => [key, fromValue(value)]));
}

function fromValue(value: google.protobuf.Value | null): unknown {
  if (value?.structValue) return fromStruct(value.structValue);
  if (value?.listValue) return value.listValue.values.map(fromValue);
  return value?.kind && value.kind !== 'nullValue' ? value[value.kind] : null;
}
