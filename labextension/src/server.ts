/** The routes of the server extension, and the types of their replies. */
import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

/** A size that is unknown is null. */
export type Bytes = number | null;

export type PartKey =
  'allocated' | 'cached' | 'overhead' | 'other_processes' | 'driver' | 'unattributed' | 'free';

export interface IGpu extends Record<PartKey, Bytes> {
  index: number | null;
  nvml_index: number | null;
  uuid: string | null;
  name: string;
  total: Bytes;
  notes: string[];
  timeline: [secondsAgo: number, used: number][];
  /** If this is false, all of the kernel's memory is counted as `overhead`. */
  is_split: boolean;
}

export interface IKernelSummary {
  id: string;
  path: string | null;
  /** A restart changes this pid, while the id stays the same. */
  process: number | null;
  /** Only a kernel that is `loaded` may be sent requests. */
  status: 'loaded' | 'outdated' | 'unloaded' | 'remote';
  busy: boolean;
  /** A kernel can also be busy with a request that the user has not made. */
  in_a_cell: boolean;
  closed: boolean;
  idle_seconds: number;
  reserved: number;
  parked: number;
  spilled: number;
}

/** A process has one of these entries for each GPU that it uses. */
export interface IProcess {
  pid: number;
  uuid: string;
  nvml_index: number;
  bytes: Bytes;
  kind: 'kernel' | 'orphan' | 'other';
  notebook: string | null;
  name: string | null;
  command: string | null;
  user: string | null;
  mine: boolean;
  started: number | null;
  kept_by: number[];
  note: string | null;
  kernel: IKernelSummary | null;
  started_by_kernel: string | null;
}

export interface ICell {
  count: number | null;
  cell_id: string | null;
  title: string;
  ok: boolean;
  devices: { index: number; allocated_delta: number; peak: Bytes }[];
}

export interface IHolder {
  path: string;
  description: string;
  advice: string;
  bytes: number;
  fix: string | null;
  frees: Bytes;
  origin: number | null;
  shared_with: string[];
  device: number;
}

export interface IHolders {
  revision: number;
  holders: IHolder[];
  unexplained: number;
  complete: boolean;
}

export interface IDiagnosis {
  cell: number | null;
  cell_id: string | null;
  summary: string;
  remedy: string;
  can_be_fixed: boolean;
}

export interface IKernelState extends IKernelSummary {
  pid: number | null;
  bytes: Bytes;
  why_unknown: string | null;
  is_newer: boolean;
  notice: string | null;
  cells: ICell[];
  warning: { kind: string; headline: string; notes: string[] } | null;
  revision: number;
  holders: IHolders | null;
  diagnosis: IDiagnosis | null;
}

export interface IKeptFile {
  path: string;
  /** The file is from the notebook of this name, which has been renamed, moved or deleted. */
  lost_notebook: string | null;
  /** This is in seconds since 1970. */
  time: number;
  bytes: number;
  variable_count: number;
  /** These are the first of the names. */
  variables: string[];
}

export interface IOverview {
  /** The GPUs were read this many seconds ago. */
  age: number;
  kept: IKeptFile[];
  problem: string | null;
  notes: string[];
  cards: IGpu[];
  kernels: IKernelSummary[];
  processes: IProcess[];
  kernel: IKernelState | null;
}

export interface IReleased {
  detached: { pid: number; command: string; in_kernels_group: boolean }[];
  holding: { pid: number; bytes: Bytes }[];
}

export class Server {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  overview(kernel = '', notebook = ''): Promise<IOverview> {
    const query = URLExt.objectToQueryString({ no_track_activity: 1, kernel, notebook });
    return this.request(`state${query}`, {});
  }

  endDescendants(kernel: string): Promise<IReleased> {
    return this.post('release', { kernel });
  }

  discard(path: string, notebook: string, kernel = ''): Promise<unknown> {
    return this.post('discard', { path, notebook, kernel });
  }

  kill({ pid, started }: IProcess): Promise<{ freed: Bytes }> {
    return this.post('kill', { pid, started });
  }

  private post<T>(route: string, body: object): Promise<T> {
    return this.request(route, { method: 'POST', body: JSON.stringify(body) });
  }

  private async request<T>(route: string, init: RequestInit): Promise<T> {
    const url = `${URLExt.join(this.settings.baseUrl, 'gpumem')}/${route}`;
    const response = await ServerConnection.makeRequest(url, init, this.settings);
    if (!response.ok) {
      throw await ServerConnection.ResponseError.create(response);
    }
    return (await response.json()) as T;
  }
}

/** Returns the HTTP status of a failed request, or 0 if there was no reply. */
export function statusOf(error: unknown): number {
  return error instanceof ServerConnection.ResponseError ? error.response.status : 0;
}
