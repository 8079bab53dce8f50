// The ways in which people, and Envoy's own parser, depart from proto-JSON in a single value.
import { Enum, type Field, type Type } from 'protobufjs/light';
import { isObject } from '../util/collections';
import { didYouMean, nearest } from '../util/spelling';
import { listSome, quote } from '../util/text';

/**
 * A marker field has no type, so these are the names of the zero values of the enums among them.
 */
const ZERO_BY_FIELD: Readonly<Record<string, string>> = {
  cluster_not_found_response_code: 'SERVICE_UNAVAILABLE',
  codec_type: 'AUTO',
  drain_type: 'DEFAULT',
  forward_client_cert_details: 'SANITIZE',
  headers_with_underscores_action: 'ALLOW',
  internal_redirect_action: 'PASS_THROUGH_INTERNAL_REDIRECT',
  path_with_escaped_slashes_action: 'IMPLEMENTATION_SPECIFIC_DEFAULT',
  priority: 'DEFAULT',
  protocol_selection: 'USE_CONFIGURED_PROTOCOL',
  require_tls: 'NONE',
  response_code: 'MOVED_PERMANENTLY',
  server_header_transformation: 'OVERWRITE',
  traffic_direction: 'UNSPECIFIED',
};

const EXPECTED: Readonly<Record<string, string>> = {
  string: 'a string',
  bool: 'true or false',
  bytes: 'base64 text',
  double: 'a number',
  float: 'a number',
  uint32: 'a whole number from 0 to 4294967295',
  uint64: 'a whole number, zero or more',
  int32: 'a whole number of 32 bits',
  int64: 'a whole number',
  Duration: 'a duration in seconds, such as "5s" or "0.25s"',
  Struct: 'an object',
};

/** Whether text given for a marker field spells the value that it would have anyway. */
export function spellsDefault(field: Field, json: unknown): boolean {
  if (typeof json !== 'string') return false;
  const zero = ZERO_BY_FIELD[field.protoName ?? field.name];
  return zero !== undefined && (json === '0' || json.toUpperCase() === zero);
}

/** The field that a wrapper such as UInt32Value stands for. */
function wrapped(type: Type): Field | undefined {
  return /.Value$/.test(type.name) ? type.fields.value : undefined;
}

/** A scalar or an enum, as proto-JSON spells it. */
export function tidyScalar(field: Field, json: unknown): unknown {
  if (typeof json !== 'string') return json;
  if (field.type === 'bool' && /^(true|false)$/i.test(json)) return json.length === 4;
  if (!(field.resolvedType instanceof Enum)) return json;
  if (/^\d+$/.test(json)) return Number(json);
  const upper = json.toUpperCase();
  return Object.keys(field.resolvedType.values).find(name => name.toUpperCase() === upper) ?? json;
}

/** Envoy also takes a wrapper or a Duration written out as a message. */
export function tidyWellKnown(type: Type, json: unknown): unknown {
  const inner = wrapped(type);
  const hasOnly = (...keys: string[]): boolean =>
    Object.keys(json as object).every(key => keys.includes(key));
  if (inner) return tidyScalar(inner, isObject(json) && hasOnly('value') ? json.value : json);
  if (type.name !== 'Duration' || !isObject(json) || !hasOnly('seconds', 'nanos')) return json;
  const [seconds, nanos] = [json.seconds, json.nanos].map(part =>
    typeof part === 'object' ? '' : String((part as string | number | undefined) ?? 0),
  );
  return `${seconds}.${nanos && nanos.padStart(9, '0')}s`;
}

/** Why a value does not fit. Only an enum's is quoted, since any other could be a secret. */
export function misfit(target: Field | Type, json: unknown): string {
  const field = 'fields' in target ? wrapped(target) : target;
  if (field?.resolvedType instanceof Enum) {
    const names = Object.keys(field.resolvedType.values);
    const choices = `one of ${listSome(names, String)}`;
    if (typeof json !== 'string') return `must be ${choices}`;
    return `is ${quote(json)}, not ${choices}${didYouMean(nearest(json, names)?.name)}`;
  }
  const kind = field?.type ?? target.name;
  // `007` and `1.10` have already lost digits, so a number cannot stand for text.
  const needsQuotes = kind === 'string' && (typeof json === 'number' || typeof json === 'boolean');
  return `must be ${EXPECTED[kind] ?? `a valid ${kind}`}${needsQuotes ? '; put it in quotes' : ''}`;
}
