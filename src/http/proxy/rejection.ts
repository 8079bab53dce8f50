// What a gateway tells the callers whose requests it fails.
import { type IncomingMessage, STATUS_CODES } from 'node:http';
import { unsupportedBy } from '../../resources/listener/listener';
import type { LocalReplies } from '../../resources/model/http-settings';
import type { ConnectionManager } from '../../resources/model/routes';
import { HeaderList } from '../../routing/http-headers';
import type { Failure } from '../../routing/http-response';
import { XdsError } from '../../util/errors';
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

/** `problem` completes a sentence about a request that will not be routed as it was sent. */
export function invalid(problem: string, status = 400): Failure {
  return { status, error: new XdsError('REQUEST_INVALID', `The request ${problem}`) };
}

export function redirected(fault: string, location: string): Failure {
  const headers = new HeaderList(['location', location]);
  return { ...invalid(`has ${fault}, and was redirected`, 307), headers };
}

/** Why no gateway can serve this Listener, if none can. */
export function whyUnservable(http: ConnectionManager): Failure | undefined {
  const problem = unsupportedBy('gateway', { http });
  if (!problem) return undefined;
  const error = new XdsError('RESOURCE_INVALID', `A gateway cannot serve the Listener: ${problem}`);
  return { status: 503, error };
}
