// Checks the edits that an authorization service asks for, and makes them.
import { CONNECTION_HEADERS, HeaderList } from '../../routing/http-headers';
import { fitsMetadata, type Refusal, type Stream, type StreamRequest } from '../../routing/stream';
import { NOT_IN_VALUE, TOKEN } from '../../util/protocol';
import { quote } from '../../util/text';
import { addHeader } from '../runner';
import type { Allowed, HeaderEdit, Reply } from './answer';
import type { HttpConfig, MutationRules } from './settings';

const MAX_HEADERS = 100;
const MAX_HEADER_BYTES = 60 * 1024;
const MAX_GRPC_MESSAGE_BYTES = 1024;
/** These say where a message ends, or belong to one connection, so an edit of one is passed over. */
const FRAMING = new Set([
  ...CONNECTION_HEADERS,
  'content-length',
  'expect',
  'http2-settings',
  'te',
  'trailer',
]);
const ROUTING = new Set(['host', ':authority', ':method', ':scheme']);
const TARGET = /^\/[!"$-~]*$/;
const ENCODED = /^(?:[\w*.+-]|%[\da-f]{2})*$/i;

const isSystem = (name: string): boolean => name.startsWith(':') || name === 'host';

/** `trim` would also take the byte 0xA0 off the end of a UTF-8 character. */
const trimmed = (value: string): string => value.replace(/^[ \t]+|(?<![ \t])[ \t]+$/g, '');

function isValid({ name, value, overwrite }: HeaderEdit): boolean {
  const isName = TOKEN.test(name.replace(/^:/, '')) && name !== '__proto__';
  return isName && !NOT_IN_VALUE.test(value) && overwrite !== undefined;
}

/** Says what is wrong with a list of edits, if anything is. It quotes nothing that is invalid. */
function faultOf(edits: readonly HeaderEdit[]): string | undefined {
  if (!edits.every(isValid)) return 'has a header whose name, value or append_action is invalid';
  const bytes = edits.reduce((sum, { name, value }) => sum + name.length + value.length, 0);
  if (edits.length <= MAX_HEADERS && bytes <= MAX_HEADER_BYTES) return undefined;
  return `is over the limit of ${MAX_HEADERS} headers or ${MAX_HEADER_BYTES / 1024} KiB of them`;
}

function isPermitted(name: string, rules: MutationRules | undefined): boolean {
  if (!rules) return true;
  if (rules.disallowed?.matches(name)) return false;
  if (rules.allowed?.matches(name)) return true;
  if (rules.disallowsAll || (!rules.allowsRouting && ROUTING.has(name))) return false;
  if (rules.disallowsSystem && name.startsWith(':')) return false;
  return rules.allowsEnvoy || !name.startsWith('x-envoy');
}

/** Gives the answer without the edits that are passed over, or else why the request must fail. */
export function validateEdits(
  answer: Allowed,
  { mutationRules: rules, validatesMutations }: HttpConfig,
  request: StreamRequest,
): Allowed | string {
  const fault = faultOf(answer.headers) ?? faultOf(answer.responseHeaders);
  if (fault) return fault;
  const isEncoded = ({ key, value }: Allowed['parameters'][number]): boolean =>
    ENCODED.test(key) && ENCODED.test(value);
  if (validatesMutations && !answer.parameters.every(isEncoded)) {
    return 'has a query parameter that is not URL-encoded';
  }
  const headers = answer.headers.filter(
    ({ name, overwrite }) => isPermitted(name, rules) && (overwrite !== false || !isSystem(name)),
  );
  const removals = answer.headersToRemove.filter(
    name => !isSystem(name) && isPermitted(name, rules),
  );
  const isCut =
    headers.length < answer.headers.length || removals.length < answer.headersToRemove.length;
  if (isCut && rules?.disallowedIsError)
    return 'has an edit that decoder_header_mutation_rules forbids';
  const impossible = headers.find(edit => isSystem(edit.name) && !canFollow(edit, request));
  if (impossible) return `changes ${quote(impossible.name)}, which is not supported here`;
  return {
    ...answer,
    headers: headers.filter(({ name }) => !FRAMING.has(name)),
    headersToRemove: removals.filter(name => !FRAMING.has(name)),
  };
}

/** The virtual host and the method have been settled, and so has the handler of a gRPC call. */
function canFollow({ name, value, overwrite }: HeaderEdit, request: StreamRequest): boolean {
  if (overwrite === 'add_if_absent' || value === request.header(name)) return true;
  return name === ':path' && !request.isCall && TARGET.test(value);
}

/** `answer` has been through `validateEdits`. Gives the names of the request headers that it edits. */
export function applyAnswer(answer: Allowed, stream: Stream): string[] {
  const { request } = stream;
  const { headers } = request;
  for (const { name, value, overwrite = true } of answer.headers) {
    if (!isSystem(name)) {
      if (!request.isCall || fitsCall(name, value))
        addHeader(headers, name, trimmed(value), overwrite);
      // The caller's own value must not pass for the one that cannot be sent.
      else if (overwrite && !/^grpc-|^content-type$/.test(name)) headers.remove(name);
    } else if (name === ':path' && overwrite !== 'add_if_absent') request.setTarget?.(value);
  }
  for (const name of answer.headersToRemove) headers.remove(name);
  for (const { name, value, overwrite } of answer.responseHeaders) {
    if (isForResponse(name)) stream.addResponseHeader(name, trimmed(value), overwrite);
  }
  const names = [...answer.headers.map(({ name }) => name), ...answer.headersToRemove];
  if (request.isCall || answer.parameters.length + answer.parametersToRemove.length === 0)
    return names;
  request.setTarget?.(request.path + editedQuery(request.search, answer));
  return [...names, ':path'];
}

/** Binary metadata is base64 on the wire, as the service gives it. */
const fitsCall = (name: string, value: string): boolean =>
  fitsMetadata(name.replace(/-bin$/, ''), value);

const isForResponse = (name: string): boolean => !isSystem(name) && !FRAMING.has(name);

/** Names are compared as an application decodes them, so that `%75ser` cannot stand in for `user`. */
function editedQuery(search: string, { parameters, parametersToRemove }: Allowed): string {
  const nameOf = (pair: string): string =>
    new URLSearchParams(`&${pair}`).keys().next().value ?? '';
  const escape = (text: string): string => text.replace(/[^!"$%'-~]+/g, encodeURIComponent);
  const set = new Map<string, string>();
  for (const { key, value } of parameters) {
    const pair = `${escape(key).replaceAll('=', '%3D')}=${escape(value)}`;
    set.set(nameOf(pair), pair);
  }
  const removed = new Set(parametersToRemove.map(nameOf));
  const kept = search
    .slice(1)
    .split('&')
    .filter(pair => pair && !set.has(nameOf(pair)));
  const query = [...kept, ...set.values()].filter(pair => !removed.has(nameOf(pair))).join('&');
  return query && `?${query}`;
}

/** Gives what the caller is to get, or else why the service's reply cannot be used. */
export function refusalOf(
  reply: Reply | undefined,
  defaultStatus: number,
  { validatesMutations, maxDeniedBodyBytes }: HttpConfig,
): Refusal | string {
  const { status = 0, headers: given = [], body: whole = Buffer.alloc(0) } = reply ?? {};
  const edits = validatesMutations ? given : given.filter(isValid);
  const fault = faultOf(edits);
  if (fault) return fault;
  const headers = new HeaderList();
  // As in Envoy, every line is kept whatever its action, since there is nothing yet to overwrite.
  for (const { name, value } of edits) if (isForResponse(name)) headers.add(name, trimmed(value));
  const body = maxDeniedBodyBytes > 0 ? whole.subarray(0, maxDeniedBodyBytes) : whole;
  if (body.length > 0 && !headers.get('content-type')) headers.add('content-type', 'text/plain');
  return {
    httpStatus: status >= 200 && status <= 599 ? status : defaultStatus,
    message: body.toString('utf8', 0, MAX_GRPC_MESSAGE_BYTES) || 'Access denied',
    headers: headers.pairs(),
    body,
  };
}
