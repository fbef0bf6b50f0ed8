from . import data as data
from . import evaluation as evaluation
from . import meta as meta
from .automl.estimator import AutoRecommender as AutoRecommender
from .data import Tensor as Tensor
from .data import from_dataframe as from_dataframe
from .data import from_sparse as from_sparse
from .data import from_xarray as from_xarray
from .data import read_csv as read_csv
from .data import read_json as read_json
from .data import read_parquet as read_parquet
from .data import shop_catalog as shop_catalog
from .data import shop_log as shop_log
from .errors import InputError as InputError
from .estimators.cpd import CPD as CPD
from .estimators.history_baselines import ItemKNN as ItemKNN
from .estimators.history_baselines import UserHistory as UserHistory
from .estimators.hoals import HOALS as HOALS
from .estimators.hosvd import HOSVD as HOSVD
from .estimators.most_popular import MostPopular as MostPopular
from .estimators.slice_als import SliceALS as SliceALS
from .estimators.slice_svd import SliceSVD as SliceSVD
from .evaluation import compare as compare
from .evaluation import cross_validate as cross_validate
from .evaluation import evaluate as evaluate
from .persistence.loading import load as load

__version__: str
