import { forward, type Forwarding } from '../forward';
import type { Flow } from '../response';
import type { RouterContext } from './passage';
import type { Reply } from './reply';

/** Forwards a request, and hands its response to `reply`. */
export function relay(forwarding: Forwarding, context: RouterContext, reply: Reply): Flow {
  return forward(forwarding, context.upstreams, context.env, reply);
}
