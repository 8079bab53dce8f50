// What a gateway tells the callers whose requests it fails.
import { type IncomingMessage, STATUS_CODES } from 'node:http';
import type {
  GatewaySettings,
  HttpSettings,
  LocalReplies,
} from '../../resources/model/http-settings';
import { HeaderList } from '../../routing/http-headers';
import type { Failure } from '../../routing/http-response';
import { XdsError } from '../../util/errors';
import { invalid } from '../router/listener-settings';
import { mapLocalReply } from '../router/local-reply';
import type { LocalResponse } from '../router/local-response';

/** The caller is told the status alone, and never the cause. */
export function answerTo(
  failure: Failure,
  req: IncomingMessage,
  localReplies: LocalReplies | undefined,
): LocalResponse {
  const { error, status, headers = new HeaderList() } = failure;
  const isSilent = (error.stage === 'route' && status !== 431) || error.stage === 'resource';
  const text = isSilent ? '' : (STATUS_CODES[status] ?? '');
  const plain = { status, headers, body: Buffer.from(text) };
  if (text) headers.set('content-type', 'text/plain');
  const header = (name: string): string | undefined => headerOf(req, name);
  const answer = localReplies ? mapLocalReply(localReplies, plain, { header }, failure) : plain;
  const { length } = answer.body;
  if (length > 0 && !headers.get('content-type')) headers.set('content-type', 'text/plain');
  if (length > 0 || req.method !== 'HEAD') headers.set('content-length', String(length));
  const isEmpty = req.method === 'HEAD' || answer.status === 204 || answer.status === 304;
  return isEmpty ? { ...answer, body: Buffer.alloc(0) } : answer;
}

/** As it was sent, since a request may fail before it has been read. */
function headerOf({ method, url, headers }: IncomingMessage, name: string): string | undefined {
  if (name === ':method') return method;
  if (name === ':path') return url;
  return headers[name === ':authority' ? 'host' : name]?.toString();
}

export function redirected(fault: string, location: string): Failure {
  const headers = new HeaderList(['location', location]);
  return { ...invalid(`has ${fault}, and was redirected`, 307), headers };
}

/** Why no gateway can serve this Listener, if none can. */
export function whyUnservable(settings: HttpSettings): Failure | undefined {
  const problem =
    settings.problem ??
    settings.gatewayProblem ??
    settings.connection?.problem ??
    protocolProblem(settings.gateway);
  if (!problem) return undefined;
  const error = new XdsError('RESOURCE_INVALID', `A gateway cannot serve the Listener: ${problem}`);
  return { status: 503, error };
}

function protocolProblem(settings: GatewaySettings | undefined): string | undefined {
  const codec = settings?.codec ?? 'HTTP1';
  if (codec !== 'HTTP1') return `codec_type is ${codec}, and a gateway speaks only HTTP/1`;
  return settings?.http1?.headerCase === 'preserve'
    ? 'http_protocol_options.header_key_format.stateful_formatter is not supported'
    : undefined;
}
