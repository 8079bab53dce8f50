// What an authorization service said, in one form for gRPC and HTTP. It has yet to be validated.
import { NONE } from '../../resources/validation';
import type { Overwrite } from '../../routing/stream';
import { messageOf } from '../../util/errors';
import { envoy } from '../../wire/generated/ext-authz';
import { asBuffer } from '../../wire/scalars';
import { fromStruct } from '../../wire/struct';
import type { HttpServiceResponse } from '../services';
import { isListed } from './check-request';
import type { HttpService, Names } from './settings';

type Option = envoy.config.core.v3.HeaderValueOption;

const HEADERS_TO_REMOVE = 'x-envoy-auth-headers-to-remove';
/** A denial has these whatever `allowed_client_headers` lists. */
const ALWAYS_FOR_CLIENT = ['www-authenticate', 'location'];
/** By the number of the `append_action`, from 1. */
const ACTIONS: readonly Overwrite[] = ['add_if_absent', true, 'overwrite_if_present'];

export interface HeaderEdit {
  /** It is in lower case. */
  readonly name: string;
  /** It has a character for each byte. */
  readonly value: string;
  /** It is unset for an `append_action` that we do not know. */
  readonly overwrite: Overwrite | undefined;
}

export interface Allowed {
  readonly kind: 'allowed';
  readonly metadata?: object | undefined;
  readonly headers: readonly HeaderEdit[];
  readonly headersToRemove: readonly string[];
  readonly responseHeaders: readonly HeaderEdit[];
  readonly parameters: readonly { readonly key: string; readonly value: string }[];
  readonly parametersToRemove: readonly string[];
}

/** The response that the service wants its caller to get. */
export interface Reply {
  /** Zero leaves it to the filter. */
  readonly status: number;
  readonly headers: readonly HeaderEdit[];
  readonly body: Buffer;
}

export interface Denied {
  readonly kind: 'denied';
  readonly metadata?: object | undefined;
  readonly reply: Reply | undefined;
}

export interface Failed {
  readonly kind: 'failed';
  readonly metadata?: object | undefined;
  /** It holds none of the service's own text, which might repeat a token. */
  readonly problem: string;
  /** It is set if the caller can bring the failure about, so that it must not let the caller in. */
  readonly isProvoked?: boolean;
  readonly reply?: Reply | undefined;
}

export type Answer = Allowed | Denied | Failed;

export function readGrpcAnswer(bytes: Uint8Array): Answer {
  let response;
  try {
    response = envoy.service.auth.v3.CheckResponse.decode(bytes);
  } catch (error) {
    return { kind: 'failed', problem: `its answer is not a CheckResponse (${messageOf(error)})` };
  }
  const { status, okResponse: ok, deniedResponse: denied, errorResponse: failed } = response;
  const struct = ok?.dynamicMetadata ?? response.dynamicMetadata;
  const metadata = struct ? fromStruct(struct) : undefined;
  if (failed) {
    const problem = 'it answered with an error_response';
    return { kind: 'failed', metadata, problem, reply: replyOf(failed) };
  }
  // Envoy reads an absent status as OK, even beside a denial, so that an empty message lets all in.
  if (status?.code || denied) {
    return { kind: 'denied', metadata, reply: denied ? replyOf(denied) : undefined };
  }
  if (!status && !ok) return { kind: 'failed', problem: 'its answer has no status' };
  return {
    kind: 'allowed',
    metadata,
    // The caller's own header must not stand beside the service's, unless the service says so.
    headers: ok?.headers.map(option => editOf(option, true)) ?? NONE,
    headersToRemove: ok?.headersToRemove.map(name => name.toLowerCase()) ?? NONE,
    responseHeaders: ok?.responseHeadersToAdd.map(option => editOf(option, false)) ?? NONE,
    parameters: ok?.queryParametersToSet ?? NONE,
    parametersToRemove: ok?.queryParametersToRemove ?? NONE,
  };
}

function replyOf({ status, headers, body }: envoy.service.auth.v3.DeniedHttpResponse): Reply {
  return {
    status: status?.code ?? 0,
    headers: headers.map(option => editOf(option, false)),
    body: Buffer.from(body),
  };
}

/** `unset` is the action of an option that names none. */
function editOf({ header, append, appendAction }: Option, unset: boolean): HeaderEdit {
  const { key = '', value = '', rawValue } = header ?? {};
  const isAscii = value !== '' && Buffer.byteLength(value) === value.length;
  return {
    name: key.toLowerCase(),
    value: isAscii
      ? value
      : (value || !rawValue ? Buffer.from(value) : asBuffer(rawValue)).toString('latin1'),
    overwrite: append ? !append.value : appendAction ? ACTIONS[appendAction - 1] : unset,
  };
}

export function readHttpAnswer(response: HttpServiceResponse, service: HttpService): Answer {
  const { status, body } = response;
  if (status >= 500) return { kind: 'failed', problem: `it answered with the status ${status}` };
  const lines = response.headers.pairs().filter(([name]) => name !== HEADERS_TO_REMOVE);
  const listedIn = (names: Names): typeof lines => lines.filter(([name]) => isListed(names, name));
  const edits = (chosen: typeof lines, overwrite: boolean): HeaderEdit[] =>
    chosen.map(([name, value]) => ({ name, value, overwrite }));
  const shared = listedIn(service.metadataHeaders);
  const metadata = shared.length > 0 ? Object.fromEntries(shared) : undefined;
  if (status !== 200) {
    const { clientHeaders: names } = service;
    const passed = lines.filter(
      ([name]) => !names || ALWAYS_FOR_CLIENT.includes(name) || isListed(names, name),
    );
    return { kind: 'denied', metadata, reply: { status, headers: edits(passed, false), body } };
  }
  const toRemove = response.headers.get(HEADERS_TO_REMOVE)?.toLowerCase().split(',') ?? NONE;
  return {
    kind: 'allowed',
    metadata,
    headers: [
      ...edits(listedIn(service.upstreamHeaders), true),
      ...edits(listedIn(service.upstreamHeadersToAppend), false),
    ],
    headersToRemove: toRemove.map(name => name.trim()),
    responseHeaders: edits(listedIn(service.clientHeadersOnSuccess), false),
    parameters: NONE,
    parametersToRemove: NONE,
  };
}
