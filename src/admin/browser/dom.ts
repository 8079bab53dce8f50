// Describes elements, and changes the live ones to match. An element whose key stays is kept, and
// with it the focus, the scroll position and any selected text. Strings only ever become text.

interface Props {
  readonly key?: string;
  readonly onclick?: () => void;
  readonly oninput?: (event: Event) => void;
  /** CSS custom properties. The page's policy forbids the `style` attribute. */
  readonly vars?: Readonly<Record<string, string>>;
  readonly [attribute: string]: unknown;
}

export interface Described {
  readonly tag: string;
  readonly props: Props;
  readonly children: readonly Child[];
}

export type Child = Described | string | false | undefined;

const SVG_TAGS = ['svg', 'path'];
const NOT_ATTRIBUTES = ['key', 'onclick', 'oninput', 'vars'];
const keys = new WeakMap<Node, string>();

/** Describes an element. The selector is a tag and any classes, as in `span.badge.good`. */
export function h(selector: string, first?: Props | Child, ...rest: Child[]): Described {
  const [tag = '', ...classes] = selector.split('.');
  const hasProps = typeof first === 'object' && !('tag' in first);
  const props = { ...(hasProps && first), class: classes.join(' ').trim() || undefined };
  return { tag, props, children: hasProps ? rest : [first as Child, ...rest] };
}

function create(child: Described | string): ChildNode {
  if (typeof child === 'string') return document.createTextNode(child);
  return SVG_TAGS.includes(child.tag)
    ? document.createElementNS('http://www.w3.org/2000/svg', child.tag)
    : document.createElement(child.tag);
}

function update(element: HTMLElement | SVGElement, { tag, props, children }: Described): void {
  for (const [name, value] of Object.entries(props)) {
    if (NOT_ATTRIBUTES.includes(name)) continue;
    if (typeof value !== 'string') element.removeAttribute(name);
    else if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  for (const name of element.getAttributeNames()) {
    if (!(name in props) && name !== 'style') element.removeAttribute(name);
  }
  for (const entry of Object.entries(props.vars ?? {})) element.style.setProperty(...entry);
  element.onclick = props.onclick ?? null;
  element.oninput = props.oninput ?? null;
  // The edges are drawn afterwards, once the cards can be measured.
  if (tag !== 'svg') patch(element, children);
}

export function patch(parent: Element, children: readonly Child[]): void {
  const wanted = new Map<string, Described | string>();
  children.forEach((child, position) => {
    if (!child) return;
    const key =
      typeof child === 'string' ? `${position}` : `${child.tag} ${child.props.key ?? position}`;
    wanted.set(wanted.has(key) ? `${key} ${position}` : key, child);
  });
  const kept = new Map<string, ChildNode>();
  for (const node of [...parent.childNodes]) {
    const key = keys.get(node);
    if (key !== undefined && wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(child);
    keys.set(node, key);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (typeof child !== 'string') update(node as HTMLElement | SVGElement, child);
    else if (node.nodeValue !== child) node.nodeValue = child;
  }
}
