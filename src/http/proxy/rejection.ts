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
