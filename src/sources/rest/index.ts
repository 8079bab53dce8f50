import type { Feed, Inbox, Source } from '../../resources/delivery';
import type { Environment } from '../../util/environment';
import { pathOf } from '../services';
import { Poller, type RestSettings } from './poller';

/** Polls `/v3/discovery:*` for each resource type that is subscribed to. */
export class RestSource implements Source {
  private readonly pollers: Poller[] = [];

  constructor(
    readonly description: string,
    private readonly settings: RestSettings,
    private readonly env: Environment,
  ) {}

  attach(inbox: Inbox): Feed {
    const path = pathOf(inbox.typeUrl, 'REST');
    if (!path) throw new TypeError(`${inbox.typeUrl} has no REST path`);
    const poller = new Poller(inbox, path, this.settings, this.env);
    this.pollers.push(poller);
    return poller;
  }

  close(): void {
    for (const poller of this.pollers) poller.close();
  }
}
