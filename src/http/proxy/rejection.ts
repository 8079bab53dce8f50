import type { HttpSettings } from '../../resources/model/http-settings';
import type { Peer } from '../../routing/request';
import { XdsError } from '../../util/errors';
import { HeaderList } from '../headers';
import type { Failure } from '../response';

/** The gateway will not route a request as it was sent. */
export function invalid(problem: string, status = 400): Failure {
  return { status, error: new XdsError('REQUEST_INVALID', `The request ${problem}`) };
}

export function redirected(location: string): Failure {
  const headers = new HeaderList(['location', location]);
  return { ...invalid('has an escaped slash in its path, and was redirected', 307), headers };
}

/** Why this Listener may not serve this caller, if it may not. */
export function refusalOf(settings: HttpSettings, peer: Peer): Failure | undefined {
  const { connection } = settings;
  const problem = settings.problem ?? settings.gatewayProblem ?? connection?.problem;
  if (problem) {
    const error = new XdsError(
      'RESOURCE_INVALID',
      `A gateway cannot serve the Listener: ${problem}`,
    );
    return { status: 503, error };
  }
  if (!connection?.tls) return undefined;
  if (!peer.secure) return invalid('came without TLS, which the Listener requires', 403);
  return connection.tls === 'mutual' && peer.principals.length === 0
    ? invalid('came without a verified client certificate, which the Listener requires', 403)
    : undefined;
}
